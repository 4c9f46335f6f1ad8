#pragma once

#include <cstddef>

#include "core/stored_rows.h"
#include "geometry/pages.h"
#include "kernels/kernel_table.h"
#include "runtime/arena.h"

namespace splitcore {

// One element of any float dtype, or an MX scale.
float read_scalar(const RowKernels& kernels, DType dtype, const std::byte* element);

// Gathers rows of an operand from wherever they lie, and turns them into float32. Calls that take
// a `head` count it from the heads that the rows were added with.
class RowReader {
 public:
  RowReader(Arena& arena, const KernelTable& kernels, int most_rows, int most_width);

  void begin(const StoredRows& source);
  void add(SlotRun run, int64_t head);

  const StoredRows& source() const { return *source_; }
  int count() const { return count_; }

  // The stored rows, with the slack that panel kernels need.
  RowList rows(int64_t head);
  // Their values as [count][pitch], zero from the width up to a whole vector.
  void decode(int64_t head, float* staged, int pitch);
  // [count], and readable for a vector more. For a source with one scale to a row.
  float* row_scales(int64_t head);

 private:
  // The rows' scales or offsets.
  struct Factors {
    const RowArray* array;
    const std::byte** starts;
    float* values;
  };

  void stage_blocks(const Factors& factors, int64_t head) const;
  void stage_columns(const Factors& factors, int64_t head, int row) const;

  const RowKernels& kernels_;
  const StoredRows* source_ = nullptr;
  const std::byte** starts_;
  Factors scale_{};
  Factors offset_{};
  int count_ = 0;
};

}  // namespace splitcore
