// What the prefill and decode drivers have in common.
//
// A driver takes one row block through its keys. It decides the order of the heads and keys, what
// to prefetch, how K and V reach the kernels, and which kernels compute the two matrix products.
// The stages between the products are the same for both drivers, and are in this file.
#pragma once

#include "attention/cpu/operand_strip.h"
#include "attention/cpu/panel_terms.h"
#include "attention/cpu/prefetch_list.h"
#include "attention/cpu/repair_pass.h"
#include "attention/cpu/strip_mask.h"
#include "runtime/stop_check.h"

namespace splitcore {

class Driver {
 public:
  // Runs the online softmax over `keys`, starting from an empty state. It leaves each row's state
  // and accumulator in the block's panels. If `stop` says so, it returns before the end.
  virtual void accumulate(const KeySet& keys, StopCheck& stop) = 0;
  // The same, as a repair pass.
  virtual void accumulate(const KeySet& keys, StopCheck& stop, RepairPass& pass) = 0;

 protected:
  ~Driver() = default;
};

// The keys in a strip of this block. A batch-invariant call's strips do not depend on its pages.
int usual_strip_keys(const RunContext& run, const RowBlock& block);

// The order in which a block goes through its heads and its strips of `strip_keys`.
//
// KV heads that are neighbours in memory go through each strip together. Other heads go through all
// of the keys one after another, `keys_alone` at a time, so that each reads one long stream.
KvCursor::Order walking_order(const RunContext& run, const RowBlock& block, int strip_keys,
                              int keys_alone);

// The same for the prefill driver, whose spans are always one strip.
inline KvCursor::Order order_of_prefill(const RunContext& run, const RowBlock& block) {
  const int strip_keys = usual_strip_keys(run, block);
  return walking_order(run, block, strip_keys, strip_keys);
}

// The first pass over a segment, and nearly always the only one. It has the functions of
// `RepairPass`, but they do nothing, so the compiler drops their calls from a driver's loop.
struct FastPass {
  static constexpr bool kCleansValues = false;

  void clean_values(OperandStrip& /*values*/) {}
  void note_scores(const Panel& /*panel*/, Range /*keys*/, const float* /*scores*/) {}
  void adjust_weights(const Panel& /*panel*/, Range /*keys*/, float* /*weights*/) {}
};

// One thread's scratch memory for a driver, with the stages that both drivers run on it.
struct DriverScratch {
  DriverScratch(Arena& arena, const Tiling& tiling);

  // Empties the panels' states. `stages_values_first` says that the pass stages a strip of V before
  // it has finished with that strip of K, so that the two need separate buffers.
  void start_pass(bool stages_values_first);

  void locate_strip(const KvSpan& strip) {
    keys.locate(strip);
    values.locate(strip);
    if (strip.source->k_extra) extra_keys.locate(strip);
  }
  void select_head(int64_t head) {
    keys.select_head(head);
    values.select_head(head);
    extra_keys.select_head(head);
  }

  // Applies the score terms and masks to a panel's products with K, in `scores`. `visibility` is
  // what `mask.classify` has just returned for this panel and these keys.
  void finish_scores(const RunContext& run, const Panel& panel, Range panel_keys,
                     Visibility visibility) {
    if (run.call.softcap || run.call.alibi_slopes) apply_score_terms(run, panel, panel_keys);
    if (visibility == Visibility::kPartial) mask.apply(run, panel, panel_keys, scores);
  }

  // Runs the softmax and any dropout, which replace the finished scores by their weights. `maxima`
  // is null, or has each row's greatest score.
  template <class Pass>
  void scores_to_weights(const RunContext& run, Panel& panel, Range panel_keys, const float* maxima,
                         bool rounds_weights, Pass& pass) {
    pass.note_scores(panel, panel_keys, scores);
    const auto softmax = rounds_weights ? panel.kernels->rounding_softmax : panel.kernels->softmax;
    softmax(scores, static_cast<int>(panel_keys.size()), maxima, panel.softmax);
    if (run.call.dropout) drop_panel_weights(run, panel, panel_keys, scores);
    if (run.hooks_adjust_weights) offer_weights_to_hooks(run, panel, panel_keys);
    pass.adjust_weights(panel, panel_keys, scores);
  }

  BlockPanels panels;
  OperandStrip keys;
  OperandStrip values;
  float* scores;  // [strip keys][panel rows]: one panel's scores, and then its weights.
  KvCursor cursor;
  PrefetchList prefetch;
  StripMask mask;
  OperandStrip extra_keys;

 private:
  void apply_score_terms(const RunContext& run, const Panel& panel, Range panel_keys) const;
  void offer_weights_to_hooks(const RunContext& run, const Panel& panel, Range panel_keys) const;
};

}  // namespace splitcore
