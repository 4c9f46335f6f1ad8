#include "cpu/key_tile.h"

#include <algorithm>

#include "kernels/dispatch.h"

namespace splitcore {
namespace {

// Kernels step past the last key, and find it again there.
void repeat_last(const std::byte** starts, int64_t count) {
  std::fill_n(starts + count, kRowListSlack, starts[count - 1]);
}

}  // namespace

void list_memory(const RowArray& array, const TilePlace& place, PrefetchList& list) {
  if (!array.has_dense_rows()) return;
  const int64_t bytes =
      (place.heads.size() - 1) * array.head_stride_bytes + array.width * array.element_stride_bytes;
  list.add(array.row(place.sequence, place.heads.begin, place.first_slot + place.keys.begin), bytes,
           place.keys.size(), array.token_stride_bytes);
}

KeyTile::KeyTile(Arena& arena, const Tiling& tiling, int width)
    : kernels_(*tiling.kernels), width_(width), pitch_(Tiling::pitch(width)) {
  const int64_t keys = tiling.most_tile_keys();
  starts_ = arena.take<const std::byte*>(keys + kRowListSlack);
  staged_starts_ = arena.take<const std::byte*>(keys + kRowListSlack);
  staged_ = arena.take<float>(keys * pitch_);
}

void KeyTile::locate(const RowArray& array, const TilePlace& place) {
  array_ = &array;
  keys_ = place.keys;
  kernels_.rows.list_rows(starts_, static_cast<int>(keys_.size()), array.row(place.sequence, 0, place.first_slot + keys_.begin),
               array.token_stride_bytes);
  repeat_last(starts_, keys_.size());
}

void KeyTile::select_head(int64_t head) {
  head_offset_bytes_ = head * array_->head_stride_bytes;
  is_staged_ = false;
}

KeyTile::View KeyTile::view(Range keys, bool in_place) {
  const int64_t first = keys.begin - keys_.begin;
  const auto count = static_cast<int>(keys.size());
  if (in_place && array_->has_dense_rows() && width_ >= kernels_.lanes) {
    return {{starts_ + first, count, width_, head_offset_bytes_}, encoding_of(array_->dtype)};
  }
  staged();
  return {{staged_starts_ + first, count, width_}, kFloat32Row};
}

float* KeyTile::staged() {
  if (is_staged_) return staged_;
  const auto count = static_cast<int>(keys_.size());
  kernels_.rows.widen[encoding_of(array_->dtype)]({starts_, count, width_, head_offset_bytes_},
                                                  array_->element_stride_bytes, staged_, pitch_);
  kernels_.rows.list_rows(staged_starts_, count, reinterpret_cast<const std::byte*>(staged_),
               pitch_ * int64_t{sizeof(float)});
  repeat_last(staged_starts_, count);
  is_staged_ = true;
  return staged_;
}

}  // namespace splitcore
