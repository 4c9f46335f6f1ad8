#include "attention/backward/backward_driver.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "attention/backward/item_rows.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

// Writes one key's gradients from its row of sums.
void write_key(const BackwardContext& context, const KeyRange& range, int64_t key,
               const float* sums) {
  for (size_t pair = 0; pair < context.call.pairs.size(); ++pair) {
    if (const auto& gradient = context.head_gradients[pair]) {
      context.forward.write_row(*gradient, context.index_of(range, key),
                                sums + context.tiling.first_column[pair],
                                context.call.pairs[pair].scale);
    }
  }
}

// Calls visit(column, high, low) with the elements of one row of two 16-bit arrays. `lows` is
// dense.
template <class Visit>
void for_each_half(const MutableRowArray& highs, const MutableRowArray& lows, RowIndex at,
                   const Visit& visit) {
  auto* const high = reinterpret_cast<uint16_t*>(highs.row(at));
  auto* const low = reinterpret_cast<uint16_t*>(lows.row(at));
  const auto visit_all = [&, width = highs.width](int64_t stride) {
    for (int64_t column = 0; column < width; ++column)
      visit(column, high[column * stride], low[column]);
  };
  // The compiler vectorises the loop whose stride is a constant.
  if (highs.has_dense_rows()) return visit_all(1);
  visit_all(highs.element_stride_bytes / int64_t{sizeof(uint16_t)});
}

}  // namespace

BackwardDriver::BackwardDriver(Arena& arena, const BackwardContext& context)
    : context_(context), tiles_(arena, context, ScoreTiles::Sums::kWanted) {
  const int64_t tile_bytes = (context.tiling.ranges.strip_keys + kMaxLanes) * kTilePitchBytes;
  weight_tile_ = arena.take<std::byte>(tile_bytes);
  gradient_tile_ = arena.take<std::byte>(tile_bytes);
  own_key_sums_ = arena.take<float>(context.tiling.key_sums_floats());
  carried_row_ = arena.take<float>(kMaxWidth);
}

// Zeroes a rectangle of both tiles. `keys` count from the strip's first.
void BackwardDriver::clear_tiles(Range keys, Range rows) {
  if (rows.empty()) return;
  const int bytes = context_.products.tile_element_bytes;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    for (std::byte* const tile : {weight_tile_, gradient_tile_}) {
      std::fill_n(tile + key * kTilePitchBytes + rows.begin * bytes, rows.size() * bytes,
                  std::byte{0});
    }
  }
}

// `key_sums` begins with the sums of the strip's first visible key.
void BackwardDriver::add_strip(const StripKeys& strip, float* key_sums) {
  const BackwardProducts& products = context_.products;
  const std::span pairs = context_.call.pairs;
  const int multiple = products.row_multiple;
  // What `add_to_keys` reads of the tiles. Whatever no panel writes there is cleared.
  const Range all_keys{strip.first,
                       strip.first + round_up(strip.count(), products.tile_key_multiple)};
  Range rows;
  for (const Panel& panel : tiles_.panels()) {
    const std::optional<StripKeys> keys = tiles_.score(panel, strip.strip);
    if (!keys) continue;
    tiles_.differentiate_softmax(panel, *keys);
    tiles_.differentiate_soft_cap(panel, *keys);
    const int64_t place =
        keys->first * kTilePitchBytes + panel.first_block_row * products.tile_element_bytes;
    const auto copy_to_tile = products.prefill[panel.size].copy_to_tile;
    copy_to_tile(tiles_.weights(), keys->count(), weight_tile_ + place);
    copy_to_tile(tiles_.gradients(), keys->count(), gradient_tile_ + place);
    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      if (pairs[pair].d_rows) tiles_.pair(pair).add_to_rows(panel, *keys, tiles_.gradients());
    }
    const Range own_rows{panel.first_block_row, panel.first_block_row + panel.kernels->rows};
    if (rows.empty()) rows.begin = rows.end = own_rows.begin / multiple * multiple;
    clear_tiles(all_keys, {rows.end, own_rows.begin});
    clear_tiles({all_keys.begin, keys->first}, own_rows);
    clear_tiles({keys->first + keys->count(), all_keys.end}, own_rows);
    rows.end = own_rows.end;
  }
  if (rows.empty()) return;

  clear_tiles(all_keys, {rows.end, round_up(rows.end, multiple)});
  rows.end = round_up(rows.end, multiple);
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    if (!pairs[pair].d_keys) continue;
    const std::byte* const tile = pair == kValuePair ? weight_tile_ : gradient_tile_;
    tiles_.pair(pair).add_to_keys(tile + strip.first * kTilePitchBytes,
                                  static_cast<int>(all_keys.size()), rows,
                                  key_sums + context_.tiling.first_column[pair]);
  }
}

// Keeps a row's float32 sums until the next round, in the memory of its gradient. A 16-bit gradient
// takes the high half of each float's bits, and the workspace the low half.
void BackwardDriver::carry_sums(size_t pair, RowIndex at, const float* sums) const {
  const MutableRowArray& gradient = *context_.call.pairs[pair].d_rows;
  if (gradient.dtype == DType::kFloat32) return context_.forward.write_row(gradient, at, sums, 1);
  for_each_half(gradient, context_.carried_low_halves[pair], at,
                [sums](int64_t column, uint16_t& high, uint16_t& low) {
                  const auto bits = std::bit_cast<uint32_t>(sums[column]);
                  high = bits >> 16;
                  low = bits & 0xFFFF;
                });
}

void BackwardDriver::read_carried_sums(size_t pair, RowIndex at, float* sums) const {
  const MutableRowArray& gradient = *context_.call.pairs[pair].d_rows;
  if (gradient.dtype == DType::kFloat32)
    return context_.forward.read_row(read_only(gradient), at, sums);
  for_each_half(gradient, context_.carried_low_halves[pair], at,
                [sums](int64_t column, uint16_t high, uint16_t low) {
                  sums[column] = std::bit_cast<float>(uint32_t{high} << 16 | low);
                });
}

// Adds a panel's sums over `keys` to those of earlier rounds. In the last round that a row sees, it
// writes the row's gradient.
void BackwardDriver::write_row_sums(size_t pair, const Panel& panel, Range keys) {
  const PackedPair& packed = tiles_.pair(pair);
  const OperandPair& operands = packed.operands();
  if (!operands.d_rows) return;
  float* sums = packed.unpack_row_sums(panel);
  for (int index = 0; index < panel.used_rows; ++index, sums += packed.pitch()) {
    const QueryRow row = panel.rows[index];
    const RowIndex at = context_.forward.index_of(row);
    const SeenByRows seen = context_.keys_seen_by(RowRectangle::of(row));
    if (!seen.has_any(keys)) continue;  // The row only shares a row block with some that do.
    if (seen.has_any({0, keys.begin})) {
      read_carried_sums(pair, at, carried_row_);
      context_.forward.kernels.vectors.blend(sums, 1, carried_row_, 1, operands.width());
    }
    if (seen.has_any({keys.end, kMaxTokens})) {
      carry_sums(pair, at, sums);
    } else {
      context_.forward.write_row(*operands.d_rows, at, sums, operands.scale);
    }
  }
}

// Lists what is read and written between this row block's arithmetic and the next's, in that order.
void BackwardDriver::list_upcoming(const BackwardItem& item, const HeadRows& block,
                                   const HeadRows& next_block, const BackwardItem* next) {
  UpcomingRows& upcoming = tiles_.upcoming();
  const auto add_rows = [&](const auto& array, const HeadRows& rows) {
    upcoming.add(array, rows.rows.size(),
                 [&](int64_t row) { return context_.forward.index_of(rows.row(row)); });
  };
  const auto add_keys = [&](const auto& array, const KeyRange& range) {
    upcoming.add(array, range.keys.size(),
                 [&](int64_t key) { return context_.index_of(range, range.keys.begin + key); });
  };
  const std::span pairs = context_.call.pairs;
  upcoming.clear();
  for (const OperandPair& pair : pairs) {
    if (pair.d_rows) add_rows(*pair.d_rows, block);
  }
  if (!next_block.rows.empty()) {
    for (const OperandPair& pair : pairs) add_rows(pair.of_rows, next_block);
  } else if (next != nullptr) {
    for (const auto& gradient : context_.head_gradients) {
      if (gradient && item.slot == BackwardItem::kNoSlot) add_keys(*gradient, item.range);
    }
    for (const OperandPair& pair : pairs) add_keys(pair.of_keys, next->range);
    const HeadRows first_block = ItemRows(context_, *next).first();
    for (const OperandPair& pair : pairs) add_rows(pair.of_rows, first_block);
  }
  upcoming.spread_over(2 * std::ssize(tiles_.panels()) *
                       std::max<int64_t>(tiles_.visible_strips(), 1));
}

void BackwardDriver::run(const BackwardItem& item, const BackwardItem* next, float* slots,
                         StopCheck& stop) {
  const BackwardTiling& tiling = context_.tiling;
  const KeyRange& range = item.range;
  const bool has_slot = item.slot != BackwardItem::kNoSlot;
  float* const key_sums = has_slot ? slots + item.slot * tiling.key_sums_floats() : own_key_sums_;
  const auto sums_of = [&](int64_t key) {
    return key_sums + (key - range.keys.begin) * tiling.key_sums_pitch;
  };
  std::fill(key_sums, sums_of(range.keys.end), 0.0F);
  const ItemRows rows(context_, item);
  HeadRows next_block = rows.first();
  if (!next_block.rows.empty()) tiles_.load_keys(range, rows.rectangle());

  while (!next_block.rows.empty()) {
    const HeadRows block = std::exchange(next_block, rows.after(next_block));
    tiles_.load_rows(block);
    list_upcoming(item, block, next_block, next);
    tiles_.for_each_strip(
        stop, [&](const StripKeys& strip) { add_strip(strip, sums_of(strip.keys.begin)); });
    if (stop.stopped()) return;
    for (const Panel& panel : tiles_.panels()) {
      for (size_t pair = 0; pair < context_.call.pairs.size(); ++pair)
        write_row_sums(pair, panel, range.keys);
    }
  }
  if (has_slot) return;
  for (int64_t key = range.keys.begin; key < range.keys.end; ++key)
    write_key(context_, range, key, sums_of(key));
}

void merge_slots(const BackwardContext& context, const SlotMerge& merge, int64_t strip,
                 float* slots) {
  const BackwardTiling& tiling = context.tiling;
  const int64_t first = strip * tiling.ranges.strip_keys;
  const int64_t end = std::min(first + tiling.ranges.strip_keys, merge.range.keys.size());
  for (int64_t key = first; key < end; ++key) {
    const auto sums_in = [&](int64_t slot) {
      return slots + slot * tiling.key_sums_floats() + key * tiling.key_sums_pitch;
    };
    float* const sums = sums_in(merge.slots.begin);
    for (int64_t slot = merge.slots.begin + 1; slot < merge.slots.end; ++slot) {
      context.forward.kernels.vectors.blend(sums, 1, sums_in(slot), 1, tiling.key_sums_pitch);
    }
    write_key(context, merge.range, merge.range.keys.begin + key, sums);
  }
}

}  // namespace splitcore
