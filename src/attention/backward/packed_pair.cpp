#include "attention/backward/packed_pair.h"

#include <algorithm>
#include <cmath>

#include "rows/encoding.h"

namespace splitcore {

PackedPair::PackedPair(Arena& arena, const BackwardContext& context, const OperandPair& operands,
                       float* staged)
    : context_(context),
      operands_(operands),
      pitch_(Tiling::pitch(operands.width())),
      padded_width_(context.forward.tiling.padded(operands.width())),
      staged_(staged),
      locator_(arena, context.forward.row_kernels, kMaxPanelRows),
      units_(arena.take<float>(std::max(pitch_, kMaxStripKeys))) {
  const BackwardTiling& tiling = context.tiling;
  const int64_t range_words = int64_t{tiling.ranges.most_keys} * pitch_;
  keys_to_multiply_ = arena.take<uint32_t>(range_words);
  // See `PackQueries` for the two spare vectors.
  rows_to_multiply_ = arena.take<float>(tiling.block_rows * (padded_width_ + 2 * kMaxLanes));
  if (operands.d_rows) {
    keys_to_add_ = arena.take<uint32_t>(range_words);
    row_sums_ = arena.take<float>(tiling.block_rows * padded_width_);
  }
  if (operands.d_keys) {
    const int capacity = round_up(tiling.block_rows, context.products.row_multiple);
    rows_to_add_ = {arena.take<uint32_t>(capacity * padded_width_), capacity, operands.width()};
  }
}

RowList PackedPair::staged_rows(int count) const {
  return {reinterpret_cast<const std::byte*>(staged_), count, operands_.width(),
          pitch_ * int64_t{sizeof(float)}};
}

void PackedPair::stage(const RowArray& array, const RowList& rows, int64_t first) const {
  context_.forward.row_kernels.widen[encoding_of(array.dtype)](rows, array.element_stride_bytes,
                                                               staged_ + first * pitch_, pitch_);
}

void PackedPair::stage_keys(const KeyRange& strip, const KeptKeys& kept) const {
  const RowArray& array = operands_.of_keys;
  if (kept.first_run(strip.keys) != strip.keys)
    std::fill_n(staged_, strip.keys.size() * pitch_, 0.0F);
  kept.for_each_run(strip.keys, [&](Range run) {
    stage(array,
          {array.row(context_.index_of(strip, run.begin)), static_cast<int>(run.size()),
           operands_.width(), array.token_stride_bytes},
          run.begin - strip.keys.begin);
  });
}

bool PackedPair::clean_row(int64_t row) const {
  const std::span values(staged_ + row * pitch_, padded_width_);
  if (context_.forward.kernels.vectors.all_finite(values.data(), padded_width_)) return false;
  std::ranges::replace_if(
      values, [](float value) { return !std::isfinite(value); }, 0.0F);
  return true;
}

PackedStrip PackedPair::strip_of(uint32_t* words, int strip) const {
  const int strip_keys = context_.tiling.ranges.strip_keys;
  const int64_t first = int64_t{strip} * strip_keys;
  return {words + first * pitch_, units_, nullptr,
          static_cast<int>(std::min<int64_t>(strip_keys, loaded_keys_ - first)), operands_.width()};
}

float* PackedPair::packed_panel(const Panel& panel) const {
  return rows_to_multiply_ + panel.first_block_row * (padded_width_ + 2 * kMaxLanes);
}

float* PackedPair::sums_of(const Panel& panel) const {
  return row_sums_ + panel.first_block_row * padded_width_;
}

void PackedPair::load_keys(const KeyRange& range, const KeptKeys& kept) {
  const BackwardProducts& products = context_.products;
  loaded_keys_ = range.keys.size();
  int64_t key = range.keys.begin;
  for (int strip = 0; key < range.keys.end; ++strip) {
    const PackedStrip packed = strip_of(keys_to_multiply_, strip);
    const Range keys{key, key + packed.keys};
    key = keys.end;
    if (kept.first_run(keys).empty()) continue;
    stage_keys({range.sequence, range.kv_head, keys}, kept);
    const RowList staged = staged_rows(packed.keys);
    products.pack_keys(staged, packed);
    if (!operands_.d_rows) continue;
    for (int row = 0; row < staged.count; ++row) clean_row(row);
    products.pack_values(staged, strip_of(keys_to_add_, strip));
  }
}

PackedPair::PanelRows PackedPair::load_rows(const Panel& panel) {
  const BackwardProducts& products = context_.products;
  const auto index_of = [&](int row) { return context_.forward.index_of(panel.rows[row]); };
  const RowArray& array = operands_.of_rows;
  stage(array, locator_.locate(array, panel.kernels->rows, index_of), 0);
  const RowList staged = staged_rows(panel.kernels->rows);
  products.prefill[panel.size].pack_queries(staged_, pitch_, staged.width, operands_.scale,
                                            packed_panel(panel));
  if (operands_.d_rows) std::fill_n(sums_of(panel), staged.count * padded_width_, 0.0F);
  PanelRows not_finite;
  if (!operands_.d_keys) return not_finite;
  for (int row = 0; row < staged.count; ++row) not_finite[row] = clean_row(row);
  products.pack_rows(staged, panel.first_block_row, rows_to_add_);
  return not_finite;
}

void PackedPair::end_rows(int end_row) {
  const int padding = round_up(end_row, context_.products.row_multiple) - end_row;
  if (padding == 0 || !operands_.d_keys) return;
  std::fill_n(staged_, pitch_, 0.0F);
  const RowList zeros{reinterpret_cast<const std::byte*>(staged_), padding, operands_.width()};
  context_.products.pack_rows(zeros, end_row, rows_to_add_);
}

void PackedPair::multiply(const Panel& panel, const StripKeys& keys, const Lookahead& ahead,
                          float* products) const {
  context_.products.prefill[panel.size].score(packed_panel(panel), nullptr,
                                              strip_of(keys_to_multiply_, keys.strip), keys.first,
                                              keys.count(), ahead, products, /*maxima=*/nullptr);
}

void PackedPair::add_to_rows(const Panel& panel, const StripKeys& keys,
                             const float* factors) const {
  context_.products.prefill[panel.size].accumulate(factors, strip_of(keys_to_add_, keys.strip),
                                                   keys.first, keys.count(), {}, kNoRescaling,
                                                   sums_of(panel));
}

void PackedPair::add_to_keys(const std::byte* tile, int keys, Range rows, float* sums) const {
  context_.products.add_to_keys(tile, keys, rows_to_add_, static_cast<int>(rows.begin),
                                static_cast<int>(rows.end), sums, context_.tiling.key_sums_pitch);
}

float* PackedPair::unpack_row_sums(const Panel& panel) const {
  panel.kernels->unpack_accumulator(sums_of(panel), operands_.width(), staged_, pitch_);
  return staged_;
}

}  // namespace splitcore
