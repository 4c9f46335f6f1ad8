#pragma once

#include <span>

#include "attention/kernels/kernel_table.h"
#include "attention/select/select_call.h"
#include "runtime/arena.h"

namespace splitcore {

// Chooses the blocks of one row from their scores, as `select_blocks` defines it. Each task has its
// own chooser.
//
// Sorting a row would cost more than scoring it. So the blocks are put in buckets by their
// estimates, whole buckets are kept from the top down, and only the bucket in which the limit falls
// is looked at again.
class RowChooser {
 public:
  RowChooser(Arena& arena, const SelectCall& call, const AttentionKernels& kernels);

  // Writes the row `row` of the call's result. `scores` and `log_pairs` have an entry for each of
  // its blocks. Every block outside `columns` is hidden, and its entries are not read.
  void choose(RowIndex row, Range columns, const float* scores, const float* log_pairs);

 private:
  // A block that is kept only if the row needs it.
  struct Candidate {
    float log_mass;  // It orders the blocks, even those whose `mass` has underflowed.
    float mass;
    int32_t column;
  };

  // What a row may still take. It is full once either is used up.
  struct Allowance {
    double mass;
    int64_t blocks;

    bool is_open() const { return mass > 0 && blocks > 0; }
  };

  // The columns that hold the positions of the row's queries.
  Range diagonal_of(RowIndex row) const;
  // Keeps the buckets that fit whole in `allowance`, and returns the candidates of the next one.
  // If all candidates are equal, it returns all of them.
  std::span<Candidate> keep_top_buckets(std::span<Candidate> candidates, Allowance& allowance);
  // Keeps candidates from the largest down, while `allowance` is open.
  void keep_largest(std::span<Candidate> candidates, Allowance allowance);

  const SelectCall& call_;
  const AttentionKernels& kernels_;
  // Each of these has an entry for each column.
  float* masses_;
  Candidate* candidates_;
  uint8_t* buckets_;
  uint8_t* kept_;
};

}  // namespace splitcore
