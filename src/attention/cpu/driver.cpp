#include "attention/cpu/driver.h"

#include <algorithm>

#include "attention/call/hooks.h"

namespace splitcore {

int usual_strip_keys(const RunContext& run, const RowBlock& block) {
  const bool follows_pages = run.call.pages && !run.is_cascade() && !run.batch_invariant;
  return run.tiling.strip_keys(
      block, follows_pages ? std::optional(run.call.pages->page_slots) : std::nullopt);
}

KvCursor::Order walking_order(const RunContext& run, const RowBlock& block, int strip_keys,
                              int keys_alone) {
  const AttentionCall& call = run.call;
  const KvRows& source = run.is_cascade() ? *call.shared : call.own;
  int heads = 1;
  if (heads_adjoin(source.k.data) && heads_adjoin(source.v.data)) {
    // Interleaved heads are prefetched a whole span ahead, and two such spans should fit in L2.
    heads = std::clamp(Tiling::kMostLookupBytes / (strip_keys * run.tiling.stored_key_bytes), 1,
                       block.heads);
  } else if (!run.is_cascade() && call.pages && call.pages->page_slots <= strip_keys) {
    heads = block.heads;
  }
  return {heads > 1 ? strip_keys : keys_alone, heads};
}

// The buffer of `keys` is wide enough for V too, because `values` may also use it.
DriverScratch::DriverScratch(Arena& arena, const Tiling& tiling)
    : panels(arena, tiling),
      keys(arena, tiling, std::max(tiling.shape.qk_width, tiling.shape.v_width)),
      values(arena, tiling, tiling.shape.v_width),
      scores(arena.take<float>(int64_t{tiling.most_strip_keys() + kScoreSlackKeys} *
                               tiling.panel_rows)),
      cursor(arena, tiling),
      prefetch(arena, tiling),
      mask(arena, tiling),
      extra_keys(arena, tiling, tiling.shape.qk_width) {}

void DriverScratch::start_pass(bool stages_values_first) {
  panels.reset();
  // If a head has only one panel, K is finished with before V is staged. Both can then use one
  // buffer, which stays in L1.
  const bool one_buffer = panels.of_head(0).size() == 1 && !stages_values_first;
  values.share_buffer(one_buffer ? &keys : nullptr);
}

// Applies the soft cap, and then ALiBi.
void DriverScratch::apply_score_terms(const RunContext& run, const Panel& panel,
                                      Range panel_keys) const {
  const auto count = static_cast<int>(panel_keys.size());
  if (const auto& cap = run.call.softcap) {
    run.kernels.vectors.soft_cap(*cap, count * panel.kernels->rows, scores);
  }
  if (run.call.alibi_slopes) subtract_alibi(run, panel, panel_keys, scores);
}

void DriverScratch::offer_weights_to_hooks(const RunContext& run, const Panel& panel,
                                           Range panel_keys) const {
  const int rows = panel.kernels->rows;
  for (int index = 0; index < rows; ++index) {
    run.call.hooks->adjust_weights(run.index_of(panel.rows[index]), panel.softmax.max[index],
                                   scores + index, panel_keys.size(), rows);
  }
}

}  // namespace splitcore
