#include "attention/backward/bias_gradient.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace splitcore {
namespace {

// Returns the tokens that read `part` of one of the bias's axes. Token i reads index i + shift,
// unless the axis has a size of 1, which all tokens read.
Range tokens_reading(Range part, int64_t axis_size, Range tokens, int64_t shift) {
  return axis_size == 1 ? tokens : intersect(tokens, {part.begin - shift, part.end - shift});
}

}  // namespace

BiasPatches::BiasPatches(const BackwardContext& context, const MutableRowArray& gradient,
                         int workers)
    : gradient(gradient),
      rows(context.tiling.block_rows),
      columns(std::min(2 * context.tiling.ranges.strip_keys, context.tiling.ranges.most_keys)),
      sequences_each(gradient.batch == 1 ? context.forward.call.batch : 1),
      heads_each(gradient.heads == 1 ? context.call.out.heads : 1),
      count(gradient.batch * gradient.heads * ceil_div(gradient.tokens, rows) *
            ceil_div(gradient.width, columns)) {
  if (workers > 1 && count > 0) {
    pieces = std::max<int64_t>(std::min(2 * workers / count, sequences_each * heads_each), 1);
  }
}

BiasPatches::Patch BiasPatches::patch(int64_t index) const {
  const auto take = [&index](int64_t end, int64_t size) {
    const int64_t pieces_of_axis = ceil_div(end, size);
    const int64_t first = std::exchange(index, index / pieces_of_axis) % pieces_of_axis * size;
    return Range{first, std::min(first + size, end)};
  };
  const Range own_columns = take(gradient.width, columns);
  const Range own_rows = take(gradient.tokens, rows);
  return {index / gradient.heads, index % gradient.heads, own_rows, own_columns};
}

void BiasPatches::write(const BackwardContext& context, int64_t index, double* sums) const {
  const Patch own = patch(index);
  for (int64_t row = own.rows.begin; row < own.rows.end; ++row, sums += columns) {
    double* const end = sums + own.columns.size();
    for (int64_t piece = 1; piece < pieces; ++piece) {
      std::transform(sums, end, sums + piece * patch_size(), sums, std::plus<>());
    }
    context.write_sums(gradient, {own.outer, own.head, row}, own.columns.begin, {sums, end});
  }
}

BiasSummer::BiasSummer(Arena& arena, const BackwardContext& context, const BiasPatches& patches)
    : context_(context),
      patches_(patches),
      tiles_(arena, context, ScoreTiles::Sums::kNone),
      by_row_(arena.take<float>(kMaxPanelRows * kMaxStripKeys)),
      own_sums_(arena.take<double>(patches.patch_size())) {}

void BiasSummer::add_panel(const Panel& panel, const StripKeys& keys, Origin origin, double* sums) {
  panel.kernels->unpack_accumulator(tiles_.gradients(), keys.count(), by_row_, kMaxStripKeys);
  for (int index = 0; index < panel.used_rows; ++index) {
    const int64_t row = patches_.gradient.tokens == 1 ? 0 : panel.rows[index].query - origin.query;
    double* const of_row = sums + row * patches_.columns;
    const float* const values = by_row_ + index * kMaxStripKeys;
    if (patches_.gradient.width == 1) {
      *of_row = std::accumulate(values, values + keys.count(), *of_row);
    } else {
      context_.forward.kernels.vectors.add_to_doubles(of_row + (keys.keys.begin - origin.key), 1,
                                                      values, 1, 1, keys.count());
    }
  }
}

void BiasSummer::add_head(const BiasPatches::Patch& patch, int32_t sequence, int64_t head,
                          double* sums, StopCheck& stop) {
  const AttentionCall& call = context_.forward.call;
  const Sequence& place = context_.forward.sequences[sequence];
  const int64_t first_row = call.dense_mask_index().row(0, place.q_start);
  const int64_t first_column = call.dense_mask_index().column(0, place.kv_start);
  const Origin origin{patch.rows.begin - first_row, patch.columns.begin - first_column};
  const Range queries =
      tokens_reading(patch.rows, patches_.gradient.tokens, {0, place.band.queries()}, first_row);
  const Range keys =
      tokens_reading(patch.columns, patches_.gradient.width, place.band.keys(), first_column);

  for (int64_t key = keys.begin; key < keys.end; key += patches_.columns) {
    const Range some_keys = intersect(keys, {key, key + patches_.columns});
    const Range seeing = intersect(queries, place.band.queries_seeing(some_keys));
    if (seeing.empty() || stop.stopped()) continue;
    const RowRectangle rows{sequence, {head, head + 1}, seeing};
    if (!context_.keys_seen_by(rows).has_any(some_keys)) continue;
    tiles_.load_keys({sequence, static_cast<int32_t>(head / call.group), some_keys}, rows);
    for (int64_t query = seeing.begin; query < seeing.end; query += patches_.rows) {
      tiles_.load_rows({sequence, head, 1, intersect(seeing, {query, query + patches_.rows})});
      tiles_.for_each_strip(stop, [&](const StripKeys& strip) {
        for (const Panel& panel : tiles_.panels()) {
          const std::optional<StripKeys> visible = tiles_.score(panel, strip.strip);
          if (!visible) continue;
          tiles_.differentiate_softmax(panel, *visible);
          add_panel(panel, *visible, origin, sums);
        }
      });
    }
  }
}

void BiasSummer::sum_piece(int64_t index, int64_t piece, double* sums, StopCheck& stop) {
  const BiasPatches::Patch patch = patches_.patch(index);
  std::fill_n(sums, patch.rows.size() * patches_.columns, 0.0);
  const int64_t heads = patches_.heads_each;
  const Range own = even_piece(patches_.sequences_each * heads, patches_.pieces, piece);
  for (int64_t at = own.begin; at < own.end; ++at) {
    add_head(patch, static_cast<int32_t>(patch.outer + at / heads), patch.head + at % heads, sums,
             stop);
  }
}

void BiasSummer::write_patch(int64_t index, StopCheck& stop) {
  sum_piece(index, 0, own_sums_, stop);
  patches_.write(context_, index, own_sums_);
}

}  // namespace splitcore
