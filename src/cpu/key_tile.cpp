#include "cpu/key_tile.h"

#include <algorithm>

#include "kernels/dispatch.h"

namespace splitcore {
namespace {

// Kernels step past the last key, and find it again there.
void repeat_last(const std::byte** starts, int64_t count) {
  std::fill_n(starts + count, kKeySlack, starts[count - 1]);
}

}  // namespace

KeyTile::KeyTile(Arena& arena, const Tiling& tiling, int width)
    : kernels_(*tiling.kernels), width_(width), pitch_(Tiling::pitch(width)) {
  const int64_t keys = std::max(tiling.model.wide.keys, tiling.model.narrow.keys);
  current_.starts = arena.take<const std::byte*>(keys + kKeySlack);
  next_.starts = arena.take<const std::byte*>(keys + kKeySlack);
  staged_starts_ = arena.take<const std::byte*>(keys + kKeySlack);
  staged_ = arena.take<float>(keys * pitch_);
}

void KeyTile::look_ahead(const RowArray& array, int64_t batch_index, int64_t head,
                         int64_t first_slot, Range keys) {
  next_.array = &array;
  next_.keys = keys;
  if (keys.empty()) return;
  const std::byte* const first = array.row(batch_index, head, first_slot + keys.begin);
  const int64_t stride = array.token_stride_bytes;
  const int64_t count = keys.size();
  const std::byte** const starts = next_.starts;
  for (int64_t key = 0; key < count; ++key) starts[key] = first + key * stride;
  repeat_last(starts, count);
}

void KeyTile::advance() {
  std::swap(current_, next_);
  is_staged_ = false;
}

KeyTile::View KeyTile::view(Range keys, bool in_place) {
  const RowArray& array = *current_.array;
  const int64_t first = keys.begin - current_.keys.begin;
  const auto count = static_cast<int>(keys.size());
  if (in_place && array.has_dense_rows() && width_ >= kernels_.lanes) {
    return {{current_.starts + first, count, width_}, encoding_of(array.dtype)};
  }
  staged();
  return {{staged_starts_ + first, count, width_}, kFloat32Row};
}

float* KeyTile::staged() {
  if (is_staged_) return staged_;
  const RowArray& array = *current_.array;
  const auto count = static_cast<int>(current_.keys.size());
  kernels_.rows.widen[encoding_of(array.dtype)]({current_.starts, count, width_},
                                                array.element_stride_bytes, staged_, pitch_);
  for (int64_t key = 0; key < count; ++key) {
    staged_starts_[key] = reinterpret_cast<const std::byte*>(staged_ + key * pitch_);
  }
  repeat_last(staged_starts_, count);
  is_staged_ = true;
  return staged_;
}

Lookahead KeyTile::ahead(int pieces, int index) const {
  const RowArray& array = *next_.array;
  if (!array.has_dense_rows()) return {};
  const Range rows = even_piece(next_.keys.size(), pieces, index);
  return {next_.starts + rows.begin, static_cast<int>(rows.size()),
          static_cast<int>(width_ * array.element_stride_bytes)};
}

}  // namespace splitcore
