#include "attention/cpu/tiling.h"

#include <bit>

#include "core/dtype.h"

namespace splitcore {
namespace {

constexpr int kMaxBlockHeads = 32;
// The most bytes that `subdivide_share` adds to a worker's partial results. The limit keeps those
// results and the worker's scratch memory under 4 MiB together.
constexpr int kSparePartialBytes = 384 << 10;

// The elements of one key's K and V, and their bytes as float32 and as stored. If the cache is
// quantised, each stored element counts as one byte, even in a 4-bit format.
struct KeySize {
  explicit KeySize(const Tiling& tiling)
      : elements(tiling.padded(tiling.shape.qk_width) + tiling.padded(tiling.shape.v_width)),
        float_bytes(elements * int{sizeof(float)}),
        stored_bytes(tiling.shape.kv_format
                         ? elements
                         : elements * static_cast<int>(traits(tiling.shape.dtype).bytes)) {}

  int elements;
  int float_bytes;
  int stored_bytes;
};

// The largest power of two of keys that fits in `bytes`, from `least` to kMaxStripKeys.
int keys_that_fit(double bytes, int key_bytes, int least) {
  const auto fitting = static_cast<int>(std::bit_floor(static_cast<uint64_t>(bytes / key_bytes)));
  return std::clamp(fitting, least, kMaxStripKeys);
}

// The most rows in a block that keep a thread's scratch memory under 4 MiB. Each row needs three
// packed queries (see `Panel`), two float32 arrays of V's width and two float64 ones. `strip_bytes`
// allows for the buffers of the strips, which grow with V's width.
int rows_that_fit_scratch(int qk_width, int v_width) {
  const size_t strip_bytes = (1280 << 10) + size_t{256} * v_width;
  const size_t row_bytes =
      3 * sizeof(float) * qk_width + 2 * (sizeof(float) + sizeof(double)) * v_width;
  return static_cast<int>(((4 << 20) - strip_bytes) / row_bytes);
}

// Chooses the keys in a decode strip. With several KV heads, one head's rows of K and V may lie a
// power of two apart, and L1 holds few such rows, so strips are shorter. They are shortest for a
// single panel of four rows: each of its sweeps over the keys reads half a cache line of V per key,
// and has little arithmetic to hide a miss behind.
int keys_per_decode_strip(const HeadShape& shape, const DecodeStripSizes& sizes, int l1_bytes,
                          int key_bytes) {
  if (shape.kv_heads == 1 || shape.group > sizes.largest_small_group) {
    return keys_that_fit(l1_bytes * sizes.usual_of_l1, key_bytes, 32);
  }
  const bool one_panel_of_four = shape.group == 3 || shape.group == 4;
  const double of_l1 = one_panel_of_four ? sizes.one_panel_of_l1 : sizes.small_group_of_l1;
  return keys_that_fit(l1_bytes * of_l1, key_bytes, 16);
}

}  // namespace

Tiling::Tiling(const InstructionSet& set, const HeadShape& shape, const CacheSizes& caches,
               const CpuProfile& profile)
    : set(&set),
      profile(&profile),
      shape(shape),
      panel_rows(set.attention->prefill[kPrefillPanels - 1].rows) {
  // Larger caches gain little, and would take a thread's scratch memory past 4 MiB.
  const int l1 = std::clamp(caches.l1_bytes, 32 << 10, 64 << 10);
  const int l2 = std::clamp(caches.l2_bytes, 256 << 10, 1 << 20);
  const BlockSizes& sizes = profile.blocks;
  const KeySize key(*this);
  const auto fitting_rows = static_cast<int>(l2 * sizes.row_block_of_l2 / key.float_bytes);
  const int most_rows = rows_that_fit_scratch(padded(shape.qk_width), padded(shape.v_width));
  const int wanted_rows = std::clamp(fitting_rows, sizes.least_block_rows, sizes.most_block_rows);
  block_rows = std::min(wanted_rows, most_rows) / panel_rows * panel_rows;
  block_heads = std::min(block_rows / 8, kMaxBlockHeads);
  prefill_tile_keys = keys_that_fit(l2 * sizes.prefill_tile_of_l2, key.float_bytes, 32);
  decode_strip_keys = keys_per_decode_strip(shape, sizes.decode_strip, l1, key.stored_bytes);
  decode_tile_keys =
      keys_that_fit(l2 * sizes.decode_tile_of_l2, key.stored_bytes, decode_strip_keys);
}

MachineModel Tiling::machine_model(int workers) const {
  const CostTerms& costs = profile->costs;
  const KeySize key(*this);
  return {
      .workers = workers,
      .decode_rows = profile->blocks.most_decode_rows,
      .panel_rows = panel_rows,
      .block_rows = block_rows,
      .block_heads = block_heads,
      .prefill = {.keys = prefill_tile_keys,
                  .row_multiple = kernels().lanes,
                  .pair_ns = key.elements * costs.prefill_multiply_add + costs.prefill_score,
                  .key_ns = key.elements * costs.prefill_element},
      .decode = {.keys = decode_tile_keys,
                 .pair_ns = key.elements * costs.decode_multiply_add + costs.decode_score,
                 .key_ns = key.stored_bytes * costs.decode_byte},
      .masked_pair_ns = costs.masked_score,
      // The literal numbers below are estimates for any CPU. Those costs are too small a part of
      // any workload to be fitted.
      .item_ns = 150,
      .item_row_ns = costs.item_row + key.elements * costs.item_element,
      .merge_ns = 1000,
      .merge_row_ns = 20 + 0.3 * shape.v_width,
      .min_share_ns = 8000,
      .merges_own_parts = true,
      .spare_partial_rows = kSparePartialBytes / (padded(shape.v_width) * int{sizeof(float)}),
  };
}

}  // namespace splitcore
