#include "attention/cpu/tiling.h"

#include <bit>

#include "attention/cpu/item_runner.h"
#include "core/dtype.h"

namespace splitcore {
namespace {

constexpr int kMaxBlockHeads = 32;
constexpr size_t kMostWorkerBytes = 4 << 20;
// The most bytes that `subdivide_share` adds to a worker's partial results.
constexpr int kSparePartialBytes = 320 << 10;
// Any strip may have to be staged as float32, so this bounds the scratch memory of the strips.
constexpr int kMostStagedStripBytes = 256 << 10;

// The elements of one key's K and V, and their bytes as float32 and as stored, without any scales.
struct KeySize {
  explicit KeySize(const Tiling& tiling)
      : elements(tiling.padded(tiling.shape.qk_width) + tiling.padded(tiling.shape.v_width)),
        float_bytes(elements * int{sizeof(float)}),
        stored_bytes(elements * stored_bits(tiling.shape) / 8) {}

  static int stored_bits(const HeadShape& shape) {
    if (!shape.kv_format) return 8 * static_cast<int>(traits(shape.dtype).bytes);
    return shape.kv_format == Format::kInt4 || shape.kv_format == Format::kMxFp4 ? 4 : 8;
  }

  int elements;
  int float_bytes;
  int stored_bytes;
};

// The largest power of two of keys that fits in `bytes`, from `least` to kMaxStripKeys.
int keys_that_fit(double bytes, int key_bytes, int least) {
  const auto fitting = static_cast<int>(std::bit_floor(static_cast<uint64_t>(bytes / key_bytes)));
  return std::clamp(fitting, least, kMaxStripKeys);
}

// The most memory that a worker needs: its scratch memory, the partial results of the blocks that
// both ends of its share cut, and those that `subdivide_share` adds.
size_t most_worker_bytes(const Tiling& tiling) {
  Arena counter;
  const ItemRunner measured(counter, tiling, /*merged_rows=*/tiling.block_rows);
  const size_t row_bytes = sizeof(RowState) + sizeof(float) * tiling.padded(tiling.shape.v_width);
  return counter.buffer_bytes() + 2 * row_bytes * tiling.block_rows + kSparePartialBytes;
}

// True if the shape uses the bfloat16 dot products, given a bfloat16 output.
bool takes_bfloat16_dots(const Tiling& tiling) {
  return tiling.kernels().bfloat16 != nullptr && tiling.shape.dtype == DType::kBFloat16 &&
         !tiling.shape.kv_format;
}

// True if the prefill kernels can take the shape's K and V without staging them as float32.
bool prefills_unstaged(const Tiling& tiling) {
  const bool is_float32 = tiling.shape.dtype == DType::kFloat32 && !tiling.shape.kv_format;
  return takes_bfloat16_dots(tiling) ||
         (is_float32 && tiling.profile->blocks.prefills_from_stored_values);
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
  prefill_tile_keys = keys_that_fit(l2 * sizes.prefill_tile_of_l2, key.float_bytes, 32);
  const auto decode_strip = [&](double of_l1, int least) {
    const double factor = shape.kv_format ? sizes.decode_strip.quantized_factor : 1;
    return std::min(keys_that_fit(l1 * of_l1 * factor, key.stored_bytes, least),
                    keys_that_fit(kMostStagedStripBytes, key.float_bytes, 32));
  };
  decode_strips = {decode_strip(sizes.decode_strip.usual_of_l1, 32),
                   decode_strip(sizes.decode_strip.few_rows_of_l1, 16),
                   decode_strip(sizes.decode_strip.paged_few_rows_of_l1, 16),
                   decode_strip(sizes.decode_strip.paged_of_l1, 32)};
  stored_key_bytes = key.stored_bytes;
  decode_tile_keys =
      keys_that_fit(l2 * sizes.decode_tile_of_l2, key.stored_bytes, decode_strips.usual);
  decode_keys_per_lookup =
      decode_tile_keys * std::clamp(kMostLookupBytes / (decode_tile_keys * key.stored_bytes), 1,
                                    profile.prefetch.decode_tiles_per_lookup);

  const auto fitting_rows = static_cast<int>(l2 * sizes.row_block_of_l2 / key.float_bytes);
  const int wanted_rows = std::clamp(fitting_rows, sizes.least_block_rows, sizes.most_block_rows);
  for (block_rows = wanted_rows / panel_rows * panel_rows;; block_rows -= panel_rows) {
    block_heads = std::min(block_rows / 8, kMaxBlockHeads);
    if (block_rows == panel_rows || most_worker_bytes(*this) <= kMostWorkerBytes) break;
  }
}

int Tiling::strip_keys(const RowBlock& block, std::optional<int64_t> page_slots) const {
  const int usual = block.is_decode ? decode_strips.usual : prefill_tile_keys;
  if (shape.kv_heads == 1 || block.rows > panel_rows) return usual;
  const bool has_few_rows =
      block.is_decode && block.rows <= profile->blocks.decode_strip.most_few_rows;
  const int paged = has_few_rows ? decode_strips.paged_few_rows : decode_strips.paged;
  const int unpaged = has_few_rows ? decode_strips.few_rows : usual;
  return page_slots && *page_slots <= paged ? std::min(paged, unpaged) : unpaged;
}

MachineModel Tiling::machine_model(int workers) const {
  const CostTerms& costs = profile->costs;
  const KeySize key(*this);
  // A bfloat16 dot product does the work of two multiply-adds.
  const int multiply_adds = takes_bfloat16_dots(*this) ? key.elements / 2 : key.elements;
  return {
      .workers = workers,
      .decode_rows = prefills_unstaged(*this) ? profile->blocks.most_unstaged_decode_rows
                                              : profile->blocks.most_decode_rows,
      .panel_rows = panel_rows,
      .block_rows = block_rows,
      .block_heads = block_heads,
      .prefill = {.keys = prefill_tile_keys,
                  .row_multiple = kernels().lanes,
                  .pair_ns = multiply_adds * costs.prefill_multiply_add + costs.prefill_score,
                  .key_ns = key.elements * costs.prefill_element},
      .decode = {.keys = decode_tile_keys,
                 .pair_ns = multiply_adds * costs.decode_multiply_add + costs.decode_score,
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
