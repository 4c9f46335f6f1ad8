#include "cpu/key_tile.h"

#include <algorithm>

#include "kernels/dispatch.h"

namespace splitcore {
namespace {

void list_array(const RowArray& array, const TilePlace& place, PrefetchList& list) {
  if (array.width > 1 && !array.has_dense_rows()) return;
  const int64_t together = heads_adjoin(array) ? place.heads.size() : 1;
  const int64_t bytes = (together - 1) * array.head_stride_bytes + array.row_bytes();
  place.addressing.for_each_run(place.tokens, [&](SlotRun run) {
    for (int64_t head = place.heads.begin; head < place.heads.end; head += together) {
      list.add(array.row(run.outer, head, run.first_slot), bytes, run.count,
               array.token_stride_bytes);
    }
  });
}

}  // namespace

bool heads_adjoin(const RowArray& array) {
  return array.head_stride_bytes >= 0 && array.head_stride_bytes <= 2 * array.row_bytes();
}

void list_memory(const StoredRows& rows, const TilePlace& place, PrefetchList& list) {
  list_array(rows.data, place, list);
  // Scales in one stream are few enough for the hardware's prefetcher; those in pages are not.
  if (place.addressing.pages != nullptr && rows.scale && rows.scale->batch_stride_bytes != 0 &&
      rows.mx_axis != BlockAxis::kTokens) {
    list_array(*rows.scale, place, list);
  }
}

KeyTile::KeyTile(Arena& arena, const Tiling& tiling, int most_width)
    : kernels_(*tiling.kernels),
      reader_(arena, kernels_, tiling.most_tile_keys(), most_width),
      staged_(arena.take<float>(int64_t{tiling.most_tile_keys()} * Tiling::pitch(most_width))),
      staged_starts_(arena.take<const std::byte*>(tiling.most_tile_keys() + kRowListSlack)) {}

void KeyTile::locate(const StoredRows& rows, const TilePlace& place) {
  keys_ = place.keys;
  reader_.begin(rows);
  place.addressing.for_each_run(place.tokens, [this](SlotRun run) { reader_.add(run, 0); });
  stored_rows_ = reader_.rows(0);
  const RowArray& data = rows.data;
  pitch_ = Tiling::pitch(stored_rows_.width);
  readable_in_place_ = data.has_dense_rows() && data.width >= kernels_.lanes &&
                       kernels_.narrow[0].score[encoding_of(data.dtype)] != nullptr &&
                       !rows.offset && !rows.varies_by_column();
}

void KeyTile::select_head(int64_t head) {
  head_ = head;
  stored_rows_.offset_bytes = head * reader_.source().data.head_stride_bytes;
  scales_ = nullptr;
  is_staged_ = false;
}

bool KeyTile::is_dense_float32() const {
  const RowArray& data = reader_.source().data;
  return data.dtype == DType::kFloat32 && data.token_stride_bytes == data.row_bytes();
}

KeyTile::View KeyTile::view(Range keys, bool in_place) {
  const int64_t first = keys.begin - keys_.begin;
  const auto count = static_cast<int>(keys.size());
  const int width = stored_rows_.width;
  if (!in_place || !readable_in_place_) {
    staged();
    return {{staged_starts_ + first, count, width}, kFloat32Row};
  }
  if (scales_ == nullptr && is_quantized()) scales_ = reader_.row_scales(head_);
  return {{stored_rows_.starts + first, count, width, stored_rows_.offset_bytes},
          encoding_of(reader_.source().data.dtype),
          scales_ == nullptr ? nullptr : scales_ + first};
}

float* KeyTile::staged() {
  if (is_staged_) return staged_;
  reader_.decode(head_, staged_, pitch_);
  const int count = reader_.count();
  kernels_.rows.list_rows(staged_starts_, count, reinterpret_cast<const std::byte*>(staged_),
                          pitch_ * int64_t{sizeof(float)});
  kernels_.rows.list_rows(staged_starts_ + count, kRowListSlack, staged_starts_[count - 1], 0);
  is_staged_ = true;
  return staged_;
}

}  // namespace splitcore
