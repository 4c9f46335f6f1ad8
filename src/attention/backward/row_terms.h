#pragma once

#include "attention/backward/score_tiles.h"

namespace splitcore {

// The first stage of a backward pass, which goes once over the rows. It sets their `RowTerms`, and
// zeroes the gradients of the rows that are in no round because the band shows them no key.
class RowPreparer {
 public:
  RowPreparer(Arena& arena, const BackwardContext& context);

  // Takes up to a row block of one query head. Returns the rows' part of that head's sink gradient.
  double prepare(const HeadRows& rows, StopCheck& stop);

 private:
  RowTerms terms_from_result(QueryRow row) const;
  void zero_if_unseeing(QueryRow row) const;
  void recompute_softmax(const HeadRows& rows, float sink, StopCheck& stop);

  const BackwardContext& context_;
  ScoreTiles tiles_;
  float* out_;
  float* d_out_;
};

}  // namespace splitcore
