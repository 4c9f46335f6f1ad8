#include "cpu/item_runner.h"

#include <algorithm>
#include <cmath>

#include "cpu/output.h"
#include "cpu/score_terms.h"

namespace splitcore {
namespace {

// As in MLA, where V is the start of K.
bool lies_within(const RowArray& part, const RowArray& whole) {
  return part.data == whole.data && part.width <= whole.width;
}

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

ItemRunner::ItemRunner(Arena& arena, const Tiling& tiling)
    : panels_(arena, tiling),
      keys_(arena, tiling, tiling.shape.qk_width),
      values_(arena, tiling, tiling.shape.v_width),
      scores_(arena.take<float>(int64_t{tiling.most_tile_keys() + kScoreSlackKeys} *
                                tiling.model.panel_rows)),
      prefetch_(arena, tiling.kernels->rows),
      mask_(arena, tiling),
      extra_keys_(arena, tiling, tiling.shape.qk_width),
      non_finite_(arena, tiling) {}

void ItemRunner::run(const RunContext& run, const Item& item) {
  block_ = item.block;
  panels_.lay_out(run, block_);
  met_partial_tile_ = careful_ = false;
  sweep(run, item.tiles);
  const std::span<const float> totals = panels_.totals();
  if (met_partial_tile_ && !run.kernels.rows.all_finite(totals.data(), std::ssize(totals))) {
    careful_ = true;
    non_finite_.reset(block_.total_rows());
    sweep(run, item.tiles);
  }
  finish(run, item);
}

void ItemRunner::sweep(const RunContext& run, Range tiles) {
  panels_.reset();
  const KeySet visible = run.keys_of(block_);
  const int tile_keys = run.tiling.model.tiles(block_.narrow).keys;
  // The sequence may be shorter than it was planned.
  tiles.end = std::min(tiles.end, visible.tile_count(tile_keys));

  // Each place is attended once the next is known, so that it can prefetch that one.
  TilePlace waiting;
  const auto take_turn = [&](const TilePlace& next) {
    if (waiting.source != nullptr) {
      prefetch(next, waiting.heads.size());
      attend_tile(run, waiting);
    }
    waiting = next;
  };

  // Heads that are neighbours in memory go through each tile together; others one after another.
  const AttentionCall& call = run.call;
  const KvRows& source = run.pool.empty() ? call.own : *call.shared;
  const int together = heads_adjoin(source.k.data) && heads_adjoin(source.v.data) ? block_.heads : 1;
  for (int64_t head = block_.first_head; head < block_.first_head + block_.heads; head += together) {
    const Range heads{head, head + together};
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Range keys = visible.tile(tile, tile_keys);
      const int64_t seam = std::clamp(call.shared_keys, keys.begin, keys.end);
      for (const Range piece : {Range{keys.begin, seam}, Range{seam, keys.end}}) {
        if (!piece.empty()) take_turn(place_of(run, block_.sequence, heads, piece));
      }
    }
  }
  take_turn({});
}

void ItemRunner::prefetch(const TilePlace& next, int64_t current_heads) {
  prefetch_.clear();
  if (const KvRows* source = next.source) {
    list_memory(source->k, next, prefetch_);
    if (source->k_extra) list_memory(*source->k_extra, next, prefetch_);
    if (!lies_within(source->v.data, source->k.data)) list_memory(source->v, next, prefetch_);
  }
  // Each panel scores, and then accumulates.
  prefetch_.deal(2 * current_heads * std::ssize(panels_.of_head(0)));
}

void ItemRunner::attend_tile(const RunContext& run, const TilePlace& place) {
  const KvRows& source = *place.source;
  keys_.locate(source.k, place);
  values_.locate(source.v, place);
  if (source.k_extra) extra_keys_.locate(*source.k_extra, place);
  for (int64_t head = place.heads.begin; head < place.heads.end; ++head) {
    keys_.select_head(head);
    values_.select_head(head);
    if (source.k_extra) extra_keys_.select_head(head);
    if (careful_) non_finite_.extract(values_);
    for (Panel& panel : panels_.of_head(head - block_.first_head)) attend(run, panel);
  }
}

void ItemRunner::attend(const RunContext& run, Panel& panel) {
  const Range keys = panel.coverage.by_any.trim(keys_.keys());
  if (keys.empty()) return;
  const TileClass tile_class = mask_.classify(run, panel, keys);
  if (tile_class == TileClass::kEmpty) return;

  score(run, panel, keys);
  if (tile_class == TileClass::kPartial) {
    mask_.apply(run, panel, keys, scores_);
    met_partial_tile_ = true;
  }
  if (careful_) non_finite_.credit(panel, keys, scores_);
  panel.kernels->softmax(scores_, static_cast<int>(keys.size()), panel.softmax);
  accumulate(panel, keys);
}

void ItemRunner::score(const RunContext& run, const Panel& panel, Range keys) {
  const PanelKernels& kernels = *panel.kernels;
  const KeyTile::View k = keys_.view(keys, block_.narrow || keys_.is_dense_float32());
  kernels.score[k.encoding](panel.queries, k.rows, prefetch_.take(), /*add=*/false, scores_);
  if (k.scales != nullptr) kernels.scale_keys(k.scales, k.rows.count, scores_);
  if (run.call.q_extra) {
    const KeyTile::View extra = extra_keys_.view(keys, block_.narrow && !extra_keys_.is_quantized());
    kernels.score[extra.encoding](panel.extra_queries, extra.rows, {}, /*add=*/true, scores_);
  }
  apply_score_terms(run, panel, keys, scores_);
}

void ItemRunner::accumulate(Panel& panel, Range keys) {
  const PanelKernels& kernels = *panel.kernels;
  // A careful sweep needs the cleaned copy of floats. Codes are finite, so only their scales do.
  const KeyTile::View v = values_.view(keys, block_.narrow && (!careful_ || values_.is_quantized()));
  if (v.scales != nullptr) {
    if (careful_) {
      std::replace_if(v.scales, v.scales + v.rows.count, [](float s) { return !std::isfinite(s); }, 0.0F);
    }
    kernels.scale_keys(v.scales, v.rows.count, scores_);
  }
  kernels.accumulate[v.encoding](scores_, v.rows, prefetch_.take(), panel.softmax, panel.totals);
}

void ItemRunner::finish(const RunContext& run, const Item& item) {
  for (const Panel& panel : panels_.all()) {
    float* totals = panels_.unpack(run, panel);
    for (int index = 0; index < panel.used_rows; ++index, totals += panels_.pitch()) {
      const int block_row = panel.first_block_row + index;
      const SoftmaxState state{panel.softmax.max[index], panel.softmax.sum[index]};
      if (careful_) non_finite_.add_to(block_row, totals);
      if (item.first_partial_row == Item::kWholeBlock) {
        finish_row(run, panel.rows[index], state, totals);
      } else {
        run.parts.put(item.first_partial_row + block_row, state, totals);
      }
    }
  }
}

}  // namespace splitcore
