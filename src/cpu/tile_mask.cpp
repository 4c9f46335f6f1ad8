#include "cpu/tile_mask.h"

#include <algorithm>

#include "kernels/dispatch.h"

namespace splitcore {
namespace {

void hide_outside_band(const RunContext& run, const Panel& panel, Range keys, float* scores) {
  const auto in_tile = [&](int64_t key) {
    return static_cast<int32_t>(std::clamp(key, keys.begin, keys.end) - keys.begin);
  };
  const int rows = panel.kernels->rows;
  PanelWindows windows;
  for (int lane = 0; lane < std::max(rows, run.kernels.lanes); ++lane) {
    const QueryRow row = panel.row_in_lane(lane);
    const Band& band = run.sequences[row.sequence].band;
    const Range window = band.window(row.query);
    windows.prefix_end[lane] = in_tile(band.prefix().end);
    windows.begin[lane] = in_tile(window.begin);
    windows.end[lane] = in_tile(window.end);
  }
  panel.kernels->hide_outside(windows, static_cast<int>(keys.size()), scores);
}

bool meets_tree(const RunContext& run, const Panel& panel, Range keys) {
  return run.call.tree && std::any_of(panel.rows, panel.rows + panel.used_rows, [&](QueryRow row) {
           return keys.end > run.sequences[row.sequence].band.tree_keys().begin;
         });
}

void hide_outside_tree(const RunContext& run, const RowArray& tree, const Panel& panel, Range keys,
                       float* scores) {
  const int rows = panel.kernels->rows;
  for (int index = 0; index < rows; ++index) {
    const QueryRow row = panel.rows[index];
    const Range ruled = run.sequences[row.sequence].band.tree_keys();
    const std::byte* const shown = tree.row(row.sequence, 0, row.query);
    for (int64_t key = std::max(keys.begin, ruled.begin); key < keys.end; ++key) {
      if (shown[(key - ruled.begin) * tree.element_stride_bytes] == std::byte{0}) {
        scores[(key - keys.begin) * rows + index] = kMinusInfinity;
      }
    }
  }
}

// A padded layout indexes dense masks by slot, and the others by position.
const std::byte* dense_entry(const RunContext& run, const RowArray& array, QueryRow row,
                             int64_t key) {
  const AttentionCall& call = run.call;
  const int64_t query = call.pages ? row.query : row.query + call.queries.start(row.sequence);
  const int64_t column = key < call.shared_keys ? key : key + call.keys.start(row.sequence);
  return array.row(row.sequence, row.head, query) + column * array.element_stride_bytes;
}

void scale_bias(float scale, std::span<float> bias) {
  for (float& value : bias) value = value == kMinusInfinity ? value : value * scale;
}

}  // namespace

TileMask::TileMask(Arena& arena, const Tiling& tiling)
    : pitch_(Tiling::pitch(tiling.most_step_keys())),
      staged_(arena.take<float>(int64_t{tiling.model.panel_rows} * pitch_)) {}

TileClass TileMask::classify(const RunContext& run, const Panel& panel, Range keys) {
  dense_count_ = 0;
  // The bias goes first, so that what it adds to a hidden key is overwritten.
  for (const auto* dense : {&run.call.bias, &run.call.keep}) {
    if (*dense && !add_dense(run, **dense, panel, keys)) return TileClass::kEmpty;
  }
  meets_tree_ = meets_tree(run, panel, keys);
  const bool full = dense_count_ == 0 && !meets_tree_ && panel.coverage.by_all.contains(keys);
  return full ? TileClass::kFull : TileClass::kPartial;
}

bool TileMask::add_dense(const RunContext& run, const RowArray& array, const Panel& panel,
                         Range keys) {
  DensePart& part = dense_[dense_count_];
  part.array = &array;
  const int rows = panel.kernels->rows;
  for (int index = 0; index < rows; ++index) {
    part.starts[index] = dense_entry(run, array, panel.rows[index], keys.begin);
  }
  const TileClass tile_class = run.kernels.rows.classify[encoding_of(array.dtype)](
      {part.starts.data(), rows, static_cast<int>(keys.size())}, array.element_stride_bytes);
  if (tile_class == TileClass::kPartial) ++dense_count_;
  return tile_class != TileClass::kEmpty;
}

void TileMask::apply(const RunContext& run, const Panel& panel, Range keys, float* scores) {
  const auto count = static_cast<int>(keys.size());
  for (const DensePart& part : std::span(dense_).first(dense_count_)) {
    run.kernels.rows.widen[encoding_of(part.array->dtype)](
        {part.starts.data(), panel.kernels->rows, count}, part.array->element_stride_bytes, staged_,
        pitch_);
    // A boolean mask is staged as 0 and minus infinity, which no scale changes.
    if (const CallExtras* extras = run.call.extras; extras != nullptr && extras->bias_scale != 1) {
      for (int64_t row = 0; row < panel.kernels->rows; ++row) {
        scale_bias(extras->bias_scale, std::span(staged_ + row * pitch_, count));
      }
    }
    panel.kernels->add_bias(staged_, pitch_, count, scores);
  }
  if (meets_tree_) hide_outside_tree(run, *run.call.tree, panel, keys, scores);
  if (!panel.coverage.by_all.contains(keys)) hide_outside_band(run, panel, keys, scores);
}

}  // namespace splitcore
