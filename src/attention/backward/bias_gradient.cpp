#include "attention/backward/bias_gradient.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace splitcore {
namespace {

// The indices of `all` that fall on `own` of the bias's axis of `size`, which broadcasts if that is
// 1. Index i lies at i + shift on the axis.
Range served_by(Range own, int64_t size, Range all, int64_t shift = 0) {
  return size == 1 ? all : intersect(all, {own.begin - shift, own.end - shift});
}

}  // namespace

BiasGradient::BiasGradient(Arena& arena, const BackwardContext& context,
                           const MutableRowArray& gradient)
    : context_(context),
      gradient_(gradient),
      patch_rows_(context.tiling.block_rows),
      patch_columns_(
          std::min(2 * context.tiling.ranges.strip_keys, context.tiling.ranges.most_keys)),
      row_patches_(ceil_div(gradient.tokens, patch_rows_)),
      column_patches_(ceil_div(gradient.width, patch_columns_)),
      tiles_(arena, context, ScoreTiles::Sums::kNone),
      by_row_(arena.take<float>(kMaxPanelRows * kMaxStripKeys)),
      sums_(arena.take<double>(patch_rows_ * patch_columns_)) {}

void BiasGradient::add_panel(const Panel& panel, const StripKeys& keys, Origin origin) {
  panel.kernels->unpack_accumulator(tiles_.gradients(), keys.count(), by_row_, kMaxStripKeys);
  for (int index = 0; index < panel.used_rows; ++index) {
    const int64_t row = gradient_.tokens == 1 ? 0 : panel.rows[index].query - origin.query;
    double* const sums = sums_ + row * patch_columns_;
    const float* const values = by_row_ + index * kMaxStripKeys;
    if (gradient_.width == 1) {
      *sums = std::accumulate(values, values + keys.count(), *sums);
    } else {
      context_.forward.kernels.vectors.add_to_doubles(sums + (keys.keys.begin - origin.key), 1,
                                                      values, 1, 1, keys.count());
    }
  }
}

void BiasGradient::add_head(const Patch& patch, int32_t sequence, int64_t head, StopCheck& stop) {
  const AttentionCall& call = context_.forward.call;
  const Sequence& place = context_.forward.sequences[sequence];
  const int64_t first_row = call.dense_mask_index().row(0, place.q_start);
  const int64_t first_column = call.dense_mask_index().column(0, place.kv_start);
  const Origin origin{patch.rows.begin - first_row, patch.columns.begin - first_column};
  const Range queries =
      served_by(patch.rows, gradient_.tokens, {0, place.band.queries()}, first_row);
  const Range keys = served_by(patch.columns, gradient_.width, place.band.keys(), first_column);

  for (int64_t key = keys.begin; key < keys.end; key += patch_columns_) {
    const Range some_keys = intersect(keys, {key, key + patch_columns_});
    const Range seeing = intersect(queries, place.band.queries_seeing(some_keys));
    if (seeing.empty() || stop.stopped()) continue;
    tiles_.load_keys({sequence, static_cast<int32_t>(head / call.group), some_keys});
    for (int64_t query = seeing.begin; query < seeing.end; query += patch_rows_) {
      tiles_.load_rows({sequence, head, 1, intersect(seeing, {query, query + patch_rows_})});
      tiles_.for_each_strip(stop, [&](const StripKeys& strip) {
        for (const Panel& panel : tiles_.panels()) {
          const std::optional<StripKeys> visible = tiles_.score(panel, strip.strip);
          if (!visible) continue;
          tiles_.differentiate_softmax(panel, *visible);
          add_panel(panel, *visible, origin);
        }
      });
    }
  }
}

void BiasGradient::write_patch(int64_t index, StopCheck& stop) {
  const auto take = [&index](int64_t count) { return std::exchange(index, index / count) % count; };
  const auto piece = [](int64_t number, int64_t size, int64_t end) {
    return Range{number * size, std::min((number + 1) * size, end)};
  };
  Patch patch;
  patch.columns = piece(take(column_patches_), patch_columns_, gradient_.width);
  patch.rows = piece(take(row_patches_), patch_rows_, gradient_.tokens);
  patch.head = take(gradient_.heads);
  patch.outer = index;
  std::fill_n(sums_, patch.rows.size() * patch_columns_, 0.0);

  const AttentionCall& call = context_.forward.call;
  const Range sequences =
      served_by({patch.outer, patch.outer + 1}, gradient_.batch, {0, call.batch});
  const Range heads =
      served_by({patch.head, patch.head + 1}, gradient_.heads, {0, call.q.data.heads});
  for (int64_t sequence = sequences.begin; sequence < sequences.end; ++sequence) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      add_head(patch, static_cast<int32_t>(sequence), head, stop);
    }
  }
  for (int64_t row = 0; row < patch.rows.size(); ++row) {
    context_.write_sums(gradient_, {patch.outer, patch.head, patch.rows.begin + row},
                        patch.columns.begin,
                        std::span(sums_ + row * patch_columns_, patch.columns.size()));
  }
}

}  // namespace splitcore
