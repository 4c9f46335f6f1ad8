#include "attention/cpu/strip_mask.h"

#include <algorithm>

#include "attention/call/hooks.h"
#include "attention/cpu/block_masking.h"
#include "rows/encoding.h"

namespace splitcore {
namespace {

void hide_outside_band(const RunContext& run, const Panel& panel, Range keys, float* scores) {
  const auto in_strip = [&](int64_t key) {
    return static_cast<int32_t>(std::clamp(key, keys.begin, keys.end) - keys.begin);
  };
  const int rows = panel.kernels->rows;
  PanelWindows windows;
  const Range common = intersect(panel.coverage.by_all.window, keys);
  windows.common_begin = common.empty() ? 0 : in_strip(common.begin);
  windows.common_end = common.empty() ? 0 : in_strip(common.end);
  for (int lane = 0; lane < std::max(rows, run.kernels.lanes); ++lane) {
    const QueryRow row = panel.row_in_lane(lane);
    const Band& band = run.sequences[row.sequence].band;
    const Range window = band.window(row.query);
    windows.prefix_end[lane] = in_strip(band.prefix().end);
    windows.begin[lane] = in_strip(window.begin);
    windows.end[lane] = in_strip(window.end);
  }
  panel.kernels->hide_outside(windows, static_cast<int>(keys.size()), scores);
}

// True if the call has a tree mask that covers some of `keys`, for some row of the panel.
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
    const Range tree_keys = run.sequences[row.sequence].band.tree_keys();
    const std::byte* const shown = tree.row(row.sequence, 0, row.query);
    for (int64_t key = std::max(keys.begin, tree_keys.begin); key < keys.end; ++key) {
      if (shown[(key - tree_keys.begin) * tree.element_stride_bytes] == std::byte{0}) {
        scores[(key - keys.begin) * rows + index] = kMinusInfinity;
      }
    }
  }
}

}  // namespace

StripMask::StripMask(Arena& arena, const Tiling& tiling)
    : pitch_(Tiling::pitch(tiling.most_strip_keys())),
      staged_(arena.take<float>(int64_t{tiling.panel_rows} * pitch_)),
      kept_blocks_(arena.take<std::byte>(kPanelBooleans)),
      partial_blocks_(arena.take<std::byte>(kPanelBooleans)) {}

Visibility StripMask::classify(const RunContext& run, const Panel& panel, Range keys) {
  dense_count_ = 0;
  // The bias goes first, so that a hidden key ends at minus infinity whatever its bias.
  for (const auto* dense : {&run.call.bias, &run.call.keep}) {
    if (*dense && !add_dense(run, **dense, panel, keys)) return Visibility::kEmpty;
  }
  if (run.blocks.exists() && !add_blocks(run, panel, keys)) return Visibility::kEmpty;
  meets_tree_ = meets_tree(run, panel, keys);
  const bool full = dense_count_ == 0 && !meets_tree_ && panel.coverage.by_all.contains(keys);
  return full ? Visibility::kFull : Visibility::kPartial;
}

bool StripMask::add_dense(const RunContext& run, const RowArray& array, const Panel& panel,
                          Range keys) {
  DensePart& part = dense_[dense_count_];
  part.data = array.data;
  part.dtype = array.dtype;
  part.stride_bytes = array.element_stride_bytes;
  const DenseMaskIndex index = run.call.dense_mask_index();
  for (int lane = 0; lane < panel.kernels->rows; ++lane) {
    const QueryRow row = panel.rows[lane];
    const Sequence& sequence = run.sequences[row.sequence];
    part.offsets_bytes[lane] =
        array.offset_bytes(row.sequence, row.head, index.row(row.query, sequence.q_start)) +
        index.column(keys.begin, sequence.kv_start) * array.element_stride_bytes;
  }
  return add_next_part(run, panel, keys);
}

bool StripMask::add_blocks(const RunContext& run, const Panel& panel, Range keys) {
  if (!panel.kept.all_keep(keys)) {
    if (panel.kept.first_run(keys).empty()) return false;
    stage_kept_blocks(run, panel, keys, kept_blocks_);
    if (!add_booleans(run, kept_blocks_, panel, keys)) return false;
  }
  const auto& partial = run.call.partial_blocks;
  return !partial || !stage_partial_blocks(run, *partial, panel, keys, partial_blocks_) ||
         add_booleans(run, partial_blocks_, panel, keys);
}

bool StripMask::add_booleans(const RunContext& run, const std::byte* shown, const Panel& panel,
                             Range keys) {
  DensePart& part = dense_[dense_count_];
  part.data = shown;
  part.dtype = DType::kBool;
  part.stride_bytes = 1;
  for (int64_t lane = 0; lane < panel.kernels->rows; ++lane) {
    part.offsets_bytes[lane] = lane * kMaxStripKeys;
  }
  return add_next_part(run, panel, keys);
}

bool StripMask::add_next_part(const RunContext& run, const Panel& panel, Range keys) {
  const DensePart& part = dense_[dense_count_];
  const Visibility visibility =
      run.kernels.classify_mask[encoding_of(part.dtype)](part.rows(panel, keys), part.stride_bytes);
  if (visibility == Visibility::kPartial) ++dense_count_;
  return visibility != Visibility::kEmpty;
}

void StripMask::apply(const RunContext& run, const Panel& panel, Range keys, float* scores) {
  const auto count = static_cast<int>(keys.size());
  for (const DensePart& part : std::span(dense_).first(dense_count_)) {
    run.row_kernels.widen[encoding_of(part.dtype)](part.rows(panel, keys), part.stride_bytes,
                                                   staged_, pitch_);
    if (run.call.hooks != nullptr && part.dtype != DType::kBool) {
      for (int64_t row = 0; row < panel.kernels->rows; ++row) {
        run.call.hooks->adjust_bias(std::span(staged_ + row * pitch_, count));
      }
    }
    panel.kernels->add_bias(staged_, pitch_, count, scores);
  }
  if (meets_tree_) hide_outside_tree(run, *run.call.tree, panel, keys, scores);
  if (!panel.coverage.by_all.contains(keys)) hide_outside_band(run, panel, keys, scores);
}

}  // namespace splitcore
