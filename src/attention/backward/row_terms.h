#pragma once

#include "attention/backward/score_tiles.h"

namespace splitcore {

// The first stage of a backward pass, which goes once over the rows. It sets their `RowTerms`, and
// zeroes the gradients of the rows that are in no round because the band and the blocks show them
// no key.
//
// The terms follow from the saved `out` and `lse`. Where the rounding of those would show in the
// gradients, they are computed again from the keys, at the cost of two more matrix products.
class RowPreparer {
 public:
  RowPreparer(Arena& arena, const BackwardContext& context);

  // Takes up to a row block of one KV head.
  void prepare(const HeadRows& rows, StopCheck& stop);

 private:
  RowTerms terms_from_result(QueryRow row) const;
  void prefetch_result(QueryRow row) const;
  void zero_if_no_visible_keys(QueryRow row) const;
  void recompute_terms(const HeadRows& rows, StopCheck& stop);
  void replace_terms(QueryRow row, SoftmaxState state, float sum) const;

  const BackwardContext& context_;
  ScoreTiles tiles_;
  float* out_;
  float* d_out_;
  float* sums_;  // For each row of the block: see `ScoreTiles::advance_softmax`.
};

// Returns the gradient of one query head's sink. All rows' terms must be set.
double sink_gradient(const BackwardContext& context, int32_t head);

}  // namespace splitcore
