#include "cpu/item_runner.h"

#include <algorithm>
#include <array>

#include "cpu/output.h"
#include "kernels/dispatch.h"

namespace splitcore {
namespace {

// The smallest panel that holds the rows, or else the largest.
const PanelKernels& panel_for(std::span<const PanelKernels> choices, int rows) {
  return *std::find_if(choices.begin(), choices.end() - 1,
                       [rows](const PanelKernels& choice) { return choice.rows >= rows; });
}

// As in "bshd", where one token's heads lie side by side.
bool heads_adjoin(const RowArray& array) {
  return array.head_stride_bytes >= 0 &&
         array.head_stride_bytes <= 2 * array.width * array.element_stride_bytes;
}

// Wide panels read such keys where they lie. Rows further apart would collide in the cache.
bool is_dense_float32(const RowArray& array) {
  return array.dtype == DType::kFloat32 &&
         array.token_stride_bytes == array.width * array.element_stride_bytes;
}

// As in MLA, where V is the start of K.
bool lies_within(const RowArray& part, const RowArray& whole) {
  return part.data == whole.data && part.width <= whole.width;
}

}  // namespace

ItemRunner::ItemRunner(Arena& arena, const Tiling& tiling)
    : keys_(arena, tiling, tiling.shape.qk_width),
      values_(arena, tiling, tiling.shape.v_width),
      prefetch_(arena, tiling.kernels->rows),
      mask_(arena, tiling),
      non_finite_(arena, tiling),
      pitch_(Tiling::pitch(std::max(tiling.shape.qk_width, tiling.shape.v_width))) {
  const MachineModel& model = tiling.model;
  const int narrow_rows = tiling.kernels->narrow[kNarrowPanels - 1].rows;
  panel_storage_ = arena.take<Panel>(std::max(model.block_rows / model.panel_rows,
                                              model.block_heads * ceil_div(model.narrow_rows, narrow_rows)));
  // Each head's last narrow panel may have rows to spare.
  const int64_t rows = model.block_rows + model.block_heads * narrow_rows;
  queries_ = arena.take<float>(rows * tiling.padded(tiling.shape.qk_width));
  totals_ = arena.take<float>(rows * tiling.padded(tiling.shape.v_width));
  const int64_t keys = tiling.most_tile_keys() + kScoreSlackKeys;
  scores_ = arena.take<float>(keys * model.panel_rows);
  staged_rows_ = arena.take<float>(int64_t{model.panel_rows} * pitch_);
}

void ItemRunner::run(const RunContext& run, const Item& item) {
  block_ = item.block;
  lay_out_panels(run);
  met_partial_tile_ = careful_ = false;
  sweep(run, item.tiles);
  if (met_partial_tile_ && !run.kernels.rows.all_finite(totals_, totals_in_use_)) {
    careful_ = true;
    non_finite_.reset(block_.total_rows());
    sweep(run, item.tiles);
  }
  finish(run, item);
}

void ItemRunner::lay_out_panels(const RunContext& run) {
  const auto choices = block_.narrow ? std::span<const PanelKernels>(run.kernels.narrow)
                                     : std::span<const PanelKernels>(run.kernels.wide);
  const Band& band = run.sequences[block_.sequence].band;
  const int64_t qk_width = run.tiling.padded(run.tiling.shape.qk_width);
  const int64_t v_width = run.tiling.padded(run.tiling.shape.v_width);
  Panel* panel = panel_storage_;
  int64_t packed_rows = 0;
  for (int row = 0; row < block_.total_rows(); ++panel) {
    const int left_in_head = block_.rows - row % block_.rows;
    panel->kernels = &panel_for(choices, left_in_head);
    const int used = std::min(left_in_head, panel->kernels->rows);
    for (int index = 0; index < used; ++index) {
      panel->rows[index] = row_of_block(block_, run.call.group, row + index);
    }
    std::fill(panel->rows + used, panel->rows + panel->kernels->rows, panel->rows[used - 1]);
    panel->used_rows = used;
    panel->first_block_row = row;
    panel->coverage = band.coverage({panel->rows[0].query, panel->rows[used - 1].query + 1});
    panel->queries = queries_ + packed_rows * qk_width;
    panel->totals = totals_ + packed_rows * v_width;
    pack_queries(run, *panel);
    packed_rows += panel->kernels->rows;
    row += used;
  }
  panels_ = {panel_storage_, panel};
  totals_in_use_ = packed_rows * v_width;
}

void ItemRunner::pack_queries(const RunContext& run, const Panel& panel) {
  const RowArray& q = run.call.q;
  const int rows = panel.kernels->rows;
  const auto width = static_cast<int>(q.width);
  std::array<const std::byte*, kMaxPanelRows> starts;
  for (int index = 0; index < rows; ++index) {
    const QueryRow row = panel.rows[index];
    starts[index] = q.row(row.sequence, row.head, run.sequences[row.sequence].q_start + row.query);
  }
  run.kernels.rows.widen[encoding_of(q.dtype)]({starts.data(), rows, width}, q.element_stride_bytes,
                                               staged_rows_, pitch_);
  panel.kernels->pack_queries(staged_rows_, pitch_, width, run.call.scale, panel.queries);
}

void ItemRunner::sweep(const RunContext& run, Range tiles) {
  std::fill_n(totals_, totals_in_use_, 0.0F);
  for (Panel& panel : panels_) {
    std::ranges::fill(panel.softmax.max, kMinusInfinity);
    std::ranges::fill(panel.softmax.sum, 0.0F);
  }

  const Band& band = run.sequences[block_.sequence].band;
  const KeySet visible = band.coverage(block_.queries(run.call.group)).by_any;
  const int tile_keys = run.tiling.model.tiles(block_.narrow).keys;
  // The sequence may be shorter than it was planned.
  tiles.end = std::min(tiles.end, visible.tile_count(tile_keys));
  if (tiles.empty()) return;

  // Heads that share pages of memory go through each tile together; others go one after another.
  const int together = heads_adjoin(run.call.k) && heads_adjoin(run.call.v) ? block_.heads : 1;
  const auto place_of = [&](int64_t head, int64_t tile) {
    const bool in_block = head < block_.first_head + block_.heads;
    return TilePlace{block_.sequence, run.sequences[block_.sequence].kv_start,
                     {head, head + together}, in_block ? visible.tile(tile, tile_keys) : Range{}};
  };
  for (int64_t head = block_.first_head; head < block_.first_head + block_.heads; head += together) {
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const bool last = tile + 1 == tiles.end;
      attend_tile(run, place_of(head, tile),
                  last ? place_of(head + together, tiles.begin) : place_of(head, tile + 1));
    }
  }
}

void ItemRunner::attend_tile(const RunContext& run, const TilePlace& place, const TilePlace& next) {
  const AttentionCall& call = run.call;
  const int64_t head_panels = std::ssize(panels_) / block_.heads;
  prefetch_.clear();
  if (!next.keys.empty()) {
    list_memory(call.k, next, prefetch_);
    if (!lies_within(call.v, call.k)) list_memory(call.v, next, prefetch_);
  }
  prefetch_.deal(static_cast<int>(2 * head_panels * place.heads.size()));

  keys_.locate(call.k, place);
  values_.locate(call.v, place);
  for (int64_t head = place.heads.begin; head < place.heads.end; ++head) {
    keys_.select_head(head);
    values_.select_head(head);
    if (careful_) non_finite_.extract(values_);
    for (Panel& panel : panels_.subspan((head - block_.first_head) * head_panels, head_panels)) {
      attend(run, panel);
    }
  }
}

void ItemRunner::attend(const RunContext& run, Panel& panel) {
  const Range keys = panel.coverage.by_any.trim(keys_.keys());
  if (keys.empty()) return;
  const TileClass tile_class = mask_.classify(run, panel, keys);
  if (tile_class == TileClass::kEmpty) return;
  const PanelKernels& kernels = *panel.kernels;

  const KeyTile::View k = keys_.view(keys, block_.narrow || is_dense_float32(run.call.k));
  kernels.score[k.encoding](panel.queries, k.rows, prefetch_.take(), scores_);
  if (tile_class == TileClass::kPartial) {
    mask_.apply(run, panel, keys, scores_);
    met_partial_tile_ = true;
  }
  if (careful_) non_finite_.credit(panel, keys, scores_);
  kernels.softmax(scores_, k.rows.count, panel.softmax);

  const KeyTile::View v = values_.view(keys, block_.narrow && !careful_);
  kernels.accumulate[v.encoding](scores_, v.rows, prefetch_.take(),
                                 panel.softmax, panel.totals);
}

void ItemRunner::finish(const RunContext& run, const Item& item) {
  for (const Panel& panel : panels_) {
    panel.kernels->unpack_totals(panel.totals, run.tiling.shape.v_width, staged_rows_, pitch_);
    for (int index = 0; index < panel.used_rows; ++index) {
      const int block_row = panel.first_block_row + index;
      const SoftmaxState state{panel.softmax.max[index], panel.softmax.sum[index]};
      float* const totals = staged_rows_ + int64_t{index} * pitch_;
      if (careful_) non_finite_.add_to(block_row, totals);
      if (item.first_partial_row == Item::kWholeBlock) {
        write_row(run, panel.rows[index], state, totals);
      } else {
        const int64_t row = item.first_partial_row + block_row;
        run.partials.states[row] = state;
        std::copy_n(totals, run.partials.pitch, run.partials.totals_of(row));
      }
    }
  }
}

}  // namespace splitcore
