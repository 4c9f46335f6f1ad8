#include "cpu/segment_runner.h"

#include <algorithm>

#include "cpu/score_terms.h"

namespace splitcore {
namespace {

// `keys` lie on one side of the shared prefix's end.
TilePlace place_of(const RunContext& run, int64_t sequence, Range heads, Range keys) {
  const AttentionCall& call = run.call;
  if (call.shared && keys.begin < call.shared_keys) return {&*call.shared, {}, keys, keys, heads};
  return {&call.own,
          {call.pages ? &*call.pages : nullptr, sequence, run.sequences[sequence].kv_start},
          {keys.begin - call.shared_keys, keys.end - call.shared_keys},
          keys,
          heads};
}

}  // namespace

SegmentRunner::SegmentRunner(Arena& arena, const Tiling& tiling)
    : panels_(arena, tiling),
      keys_(arena, tiling, std::max(tiling.shape.qk_width, tiling.shape.v_width)),
      values_(arena, tiling, tiling.shape.v_width),
      scores_(arena.take<float>(int64_t{tiling.most_step_keys() + kScoreSlackKeys} *
                                tiling.model.panel_rows)),
      prefetch_(arena, tiling.kernels->rows),
      mask_(arena, tiling),
      extra_keys_(arena, tiling, tiling.shape.qk_width),
      non_finite_(arena, tiling),
      large_values_(arena, tiling),
      packed_(arena, tiling) {}

void SegmentRunner::start_block(const RunContext& run, const RowBlock& block,
                                const KeySet& visible) {
  block_ = block;
  visible_ = visible;
  const int64_t tile_count = visible.tile_count(run.tiling.model.tiles(block.narrow).keys);
  step_keys_ = run.tiling.step_keys(block.narrow, tile_count);
  packed_kernels_ = PackedTile::kernels_for(run, block);
  blanks_unseen_keys_ = packed_kernels_ != nullptr && packed_kernels_ == run.kernels.int8 &&
                        may_have_unseen_keys(run);
  panels_.lay_out(run, block, packed_kernels_);
}

// Leaves the segment's totals in the panels, and returns false if the call was told to stop. Totals
// that are not finite may be wrong for two reasons, and each is ruled out by one more pass.
bool SegmentRunner::accumulate_segment(const RunContext& run, Range tiles, StopCheck& stop) {
  const auto needs_another_pass = [&] {
    const std::span<const float> totals = panels_.totals();
    return !stop.stopped() && !run.kernels.rows.all_finite(totals.data(), std::ssize(totals));
  };
  if (packed_kernels_ != nullptr) packed_kernels_->enter();
  nan_safe_pass_ = scales_weights_ = false;
  accumulate_tiles(run, tiles, stop);
  if (needs_another_pass()) {
    nan_safe_pass_ = true;
    accumulate_tiles(run, tiles, stop);
    scales_weights_ = needs_another_pass() && large_values_.find(run, panels_);
    if (scales_weights_) accumulate_tiles(run, tiles, stop);
  }
  if (packed_kernels_ != nullptr) packed_kernels_->leave();
  return !stop.stopped();
}

// Runs the online softmax over the tiles from the start, and leaves the totals in the panels.
void SegmentRunner::accumulate_tiles(const RunContext& run, Range tiles, StopCheck& stop) {
  panels_.reset();
  if (nan_safe_pass_) non_finite_.reset(block_.total_rows());
  // A lone panel is done with K before it needs V, and one buffer for both stays in L1.
  values_.share_buffer(panels_.of_head(0).size() == 1 && !nan_safe_pass_ ? &keys_ : nullptr);
  const int tile_keys = run.tiling.model.tiles(block_.narrow).keys;

  // Each place is attended once the next is known, so that it can prefetch that one.
  TilePlace waiting;
  const auto take_turn = [&](const TilePlace& next) {
    if (waiting.source != nullptr) {
      prefetch(waiting, next);
      attend_tile(run, waiting);
    }
    waiting = next;
  };

  // Heads that are neighbours in memory go together, a step at a time; others one after another.
  const AttentionCall& call = run.call;
  const KvRows& source = run.pool.empty() ? call.own : *call.shared;
  const bool small_pages = run.pool.empty() && call.pages && call.pages->page_slots <= step_keys_;
  const bool neighbours =
      small_pages || (heads_adjoin(source.k.data) && heads_adjoin(source.v.data));
  const int together = neighbours ? block_.heads : 1;
  const int place_keys = together > 1 ? step_keys_ : run.tiling.place_keys(block_.narrow);
  const Range all = visible_.span(tiles, tile_keys);
  for (int64_t head = block_.first_head; head < block_.first_head + block_.heads;
       head += together) {
    const Range heads{head, head + together};
    for (const Range keys : {intersect(all, visible_.prefix), intersect(all, visible_.window)}) {
      if (keys.empty()) continue;
      const int64_t seam = std::clamp(call.shared_keys, keys.begin, keys.end);
      for (int64_t begin = keys.begin, end = 0; begin < keys.end; begin = end) {
        end = std::min(begin + place_keys, begin < seam ? seam : keys.end);
        // Whatever the host ran may have changed the state that the packed kernels set up.
        if (stop.poll() && packed_kernels_ != nullptr) packed_kernels_->enter();
        if (stop.stopped()) return;
        take_turn(place_of(run, block_.sequence, heads, {begin, end}));
      }
    }
  }
  take_turn({});
}

void SegmentRunner::prefetch(const TilePlace& current, const TilePlace& next) {
  prefetch_.clear();
  // One step ahead is far enough, and what arrives is then still in L1 when it is needed.
  const int64_t heads = current.heads.size();
  if (heads == 1) {
    list_memory(std::array{current.some_keys(step_keys_, current.keys.size()),
                           next.some_keys(0, step_keys_)},
                prefetch_);
  } else if (heads_adjoin(current.source->k.data)) {
    list_memory({&next, 1}, prefetch_);  // A step of each head is the least that lies in one piece.
  } else {
    list_memory(std::array{current.some_heads(1, heads), next.some_heads(0, 1)}, prefetch_);
  }
  // Each panel scores, and then accumulates.
  prefetch_.deal(2 * ceil_div(current.keys.size(), step_keys_) * heads *
                 std::ssize(panels_.of_head(0)));
}

void SegmentRunner::attend_tile(const RunContext& run, const TilePlace& place) {
  const KvRows& source = *place.source;
  keys_.locate(source.k, place, block_.narrow);
  values_.locate(source.v, place, block_.narrow);
  if (const auto& extra = source.k_extra) {
    // Its products are added to finished scores, so its scales cannot be applied afterwards.
    extra_keys_.locate(*extra, place, block_.narrow && !extra->scale);
  }
  for (int64_t head = place.heads.begin; head < place.heads.end; ++head) {
    for (int64_t begin = place.keys.begin; begin < place.keys.end; begin += step_keys_) {
      const Range step{begin, std::min(begin + step_keys_, place.keys.end)};
      keys_.select(head, step);
      values_.select(head, step);
      if (source.k_extra) extra_keys_.select(head, step);
      const std::span<Panel> panels = panels_.of_head(head - block_.first_head);
      step_is_packed_ = packed_kernels_ != nullptr;
      if (blanks_unseen_keys_) {
        const auto products = blank_unseen_keys(run, panels, mask_, scores_, keys_, values_);
        if (products == StepProducts::kNone) continue;
        step_is_packed_ = products == StepProducts::kIntegers;
      }
      if (step_is_packed_) packed_.select(*packed_kernels_, step);
      if (nan_safe_pass_) non_finite_.extract(values_);
      for (Panel& panel : panels) attend_panel(run, panel);
    }
  }
}

void SegmentRunner::attend_panel(const RunContext& run, Panel& panel) {
  Range keys = panel.coverage.by_any.trim(keys_.keys());
  if (keys.empty()) return;
  if (step_is_packed_) keys = packed_.align(keys);
  const TileClass tile_class = mask_.classify(run, panel, keys);
  if (tile_class == TileClass::kEmpty) return;

  score(run, panel, keys);
  if (tile_class == TileClass::kPartial) mask_.apply(run, panel, keys, scores_);
  if (nan_safe_pass_) non_finite_.credit(panel, keys, scores_);
  panel.kernels->softmax(scores_, static_cast<int>(keys.size()), panel.softmax);
  if (run.call.extras != nullptr) round_weights(run, panel, keys, scores_);
  if (scales_weights_) large_values_.scale_down(panel, keys.size(), scores_);
  accumulate(panel, keys);
}

void SegmentRunner::score(const RunContext& run, const Panel& panel, Range keys) {
  const PanelKernels& kernels = *panel.kernels;
  if (step_is_packed_) {
    packed_.pack(keys_, values_);
    packed_.score(panel, keys, prefetch_.take(), scores_);
  } else {
    const KeyTile::View k = keys_.view(keys, /*allow_in_place=*/true);
    kernels.score[k.encoding](k.encoding == kInt8Row ? panel.packed_queries : panel.queries, k.rows,
                              prefetch_.take(), /*add=*/false, scores_);
    if (k.scales != nullptr) kernels.scale_keys(k.scales, k.rows.count, scores_);
  }
  if (run.call.q_extra) {
    const KeyTile::View extra = extra_keys_.view(keys, /*allow_in_place=*/true);
    kernels.score[extra.encoding](panel.extra_queries, extra.rows, {}, /*add=*/true, scores_);
  }
  apply_score_terms(run, panel, keys, scores_);
}

void SegmentRunner::accumulate(Panel& panel, Range keys) {
  if (step_is_packed_) {
    packed_.accumulate(panel, keys, prefetch_.take(), scores_);
    return;
  }
  const PanelKernels& kernels = *panel.kernels;
  // Wide panels need padded rows, and a NaN-safe pass needs the cleaned copy of all but int8,
  // whose codes are finite.
  const KeyTile::View v =
      values_.view(keys, block_.narrow && (!nan_safe_pass_ || values_.encoding() == kInt8Row));
  if (v.scales != nullptr) kernels.scale_keys(v.scales, v.rows.count, scores_);
  kernels.accumulate[v.encoding](scores_, v.rows, prefetch_.take(), panel.softmax, panel.totals);
}

}  // namespace splitcore
