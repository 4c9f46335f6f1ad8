#include "attention/cpu/dot_strip.h"

#include <utility>

namespace splitcore {
namespace {

// Takes memory for a packed strip of any format. A word holds at least two elements.
PackedStrip take_strip(Arena& arena, int rows, int row_elements, int mean_width) {
  return {arena.take<uint32_t>(int64_t{rows} * round_up(row_elements / 2, kMaxLanes)),
          arena.take<float>(rows), arena.take<float>(mean_width), 0, 0};
}

}  // namespace

DotStrip::DotStrip(Arena& arena, const Tiling& tiling)
    : keys_(take_strip(arena, tiling.prefill_tile_keys + kMaxLanes,
                       tiling.padded(tiling.shape.qk_width), tiling.padded(tiling.shape.qk_width))),
      values_(take_strip(arena, Tiling::pitch(tiling.shape.v_width), tiling.prefill_tile_keys, 0)) {
}

Range DotStrip::align(Range keys) const {
  const int multiple = kernels_->key_multiple;
  return {keys.begin - (keys.begin - strip_.begin) % multiple,
          std::min(strip_.begin + round_up(keys.end - strip_.begin, multiple), strip_.end)};
}

void DotStrip::pack(OperandStrip& keys, OperandStrip& values, bool copies_keys) {
  if (std::exchange(is_packed_, true)) return;
  keys_.keys = values_.keys = static_cast<int>(strip_.size());
  keys_.width = keys.width();
  values_.width = values.width();
  const RowList key_rows = keys.view(strip_).rows;
  const bool stay_in_place = kernels_->reads_stored_keys && keys.encoding() == kBFloat16Row &&
                             keys.width() % 4 == 0 && !copies_keys;
  keys_.stored = stay_in_place ? key_rows : RowList{};
  if (!stay_in_place) kernels_->pack_keys[keys.encoding()](key_rows, keys_);
  kernels_->pack_values[values.encoding()](values.view(strip_).rows, values_);
}

}  // namespace splitcore
