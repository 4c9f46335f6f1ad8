#pragma once

#include "attention/cpu/large_values.h"
#include "attention/cpu/non_finite_values.h"

namespace splitcore {

// A further pass over a segment whose accumulators came out not finite.
//
// The fast pass has no checks, so such a result may be wrong for two reasons: a hidden key's NaN or
// infinity was multiplied by its weight of 0, or a sum of finite values overflowed. The first
// repair pass removes the first cause (`NonFiniteValues`). If a row has still overflowed, a second
// repair pass removes both (`LargeValues`).
class RepairPass {
 public:
  static constexpr bool kCleansValues = true;

  RepairPass(Arena& arena, const Tiling& tiling)
      : non_finite_(arena, tiling), large_values_(arena, tiling) {}

  // Prepares the first repair pass of a block with this many rows.
  void start(int block_rows) {
    non_finite_.reset(block_rows);
    scales_weights_ = false;
  }
  // Call after the first repair pass. If any row overflowed, prepares a second and returns true.
  bool start_again_for_overflow(const RunContext& run, BlockPanels& panels, int block_rows) {
    scales_weights_ = large_values_.find(run, panels);
    if (scales_weights_) non_finite_.reset(block_rows);
    return scales_weights_;
  }

  // A driver calls `clean_values` for each strip. For each panel, it calls `note_scores` after the
  // masks and `adjust_weights` after the softmax.
  void clean_values(OperandStrip& values) { non_finite_.extract(values); }
  void note_scores(const Panel& panel, Range keys, const float* scores) {
    non_finite_.credit(panel, keys, scores);
  }
  void adjust_weights(const Panel& panel, Range keys, float* weights) const {
    if (scales_weights_) large_values_.scale_down(panel, keys.size(), weights);
  }

  // Turns a row's result from the last pass into its true result.
  void restore(int block_row, RowResult& result) const {
    if (scales_weights_) large_values_.restore(block_row, result);
    non_finite_.add_to(block_row, result.values);
  }

 private:
  NonFiniteValues non_finite_;
  LargeValues large_values_;
  bool scales_weights_ = false;
};

}  // namespace splitcore
