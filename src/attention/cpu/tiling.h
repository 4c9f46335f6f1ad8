#pragma once

#include <algorithm>
#include <optional>

#include "attention/kernels/kernel_table.h"
#include "attention/plan/head_shape.h"
#include "attention/plan/machine_model.h"
#include "attention/plan/row_blocks.h"
#include "runtime/cache_sizes.h"
#include "runtime/cpu_profile.h"

namespace splitcore {

// The block sizes with which one instruction set runs one head shape. They follow from a
// `CpuProfile` and the sizes of the caches, and keep a thread's scratch memory under 4 MiB.
struct Tiling {
  // The most strips in a segment, whose results are summed in float32. The rounding error is worst
  // when all terms are equal, and is then a few millionths of the sum.
  static constexpr int kSegmentStrips = 256;
  // The most bytes of K and V that a driver looks up at once, unless one tile of one head has more.
  static constexpr int kMostLookupBytes = 512 << 10;

  Tiling(const InstructionSet& set, const HeadShape& shape,
         const CacheSizes& caches = cache_sizes())
      : Tiling(set, shape, caches, profile_of_this_cpu(set.unit)) {}
  // The tiling borrows `set` and `profile`.
  Tiling(const InstructionSet& set, const HeadShape& shape, const CacheSizes& caches,
         const CpuProfile& profile);

  // These sizes and their costs, for the planner.
  MachineModel machine_model(int workers) const;

  const AttentionKernels& kernels() const { return *set->attention; }
  int tile_keys(bool is_decode) const { return is_decode ? decode_tile_keys : prefill_tile_keys; }
  int most_keys_per_lookup() const { return std::max(decode_keys_per_lookup, prefill_tile_keys); }
  // The keys in a strip of this block. `page_slots` is set if they may depend on the size of the
  // cache's pages. A block's shortest strips are those of pages of one slot.
  int strip_keys(const RowBlock& block, std::optional<int64_t> page_slots) const;
  int most_strip_keys() const { return std::max(decode_strips.usual, prefill_tile_keys); }
  // How many of a block's tiles make a segment, if its strips have this many keys.
  int segment_tiles(const RowBlock& block, int keys_in_strip) const {
    return kSegmentStrips * std::min(keys_in_strip, least_strip_step_keys) /
           tile_keys(block.is_decode);
  }
  // Small blocks of a block mask cut the keys into more and shorter strips, each of which may be a
  // kept block with a hidden one after it. This keeps a segment near kSegmentStrips of them.
  void shorten_segments_for(int64_t mask_block_keys) {
    least_strip_step_keys = static_cast<int>(std::min<int64_t>(2 * mask_block_keys, kMaxStripKeys));
  }
  // A width, rounded up to whole vectors.
  int padded(int width) const { return round_up(width, kernels().lanes); }
  // The floats that a packing of the queries may take for each row: see `PackQueries`.
  int query_floats() const { return padded(shape.qk_width) + 2 * kernels().lanes; }
  // The floats from one staged row to the next. It is an odd number of cache lines, so that the
  // elements of one column fall in different sets of L1.
  static constexpr int pitch(int width) {
    constexpr int kLineFloats = kCacheLineBytes / sizeof(float);
    return round_up(width, kLineFloats) | kLineFloats;
  }

  const InstructionSet* set;
  const CpuProfile* profile;
  HeadShape shape;
  int panel_rows;         // The rows of the largest prefill panel.
  int block_rows;         // The most rows in a block, over all of its heads.
  int block_heads;        // The most KV heads in a block.
  int prefill_tile_keys;  // A prefill tile is usually one strip.
  int decode_tile_keys;
  // The keys in a decode strip: see `DecodeStripSizes`.
  struct {
    int usual;
    int few_rows;
    int paged_few_rows;
    int paged;
  } decode_strips;
  int stored_key_bytes;  // Of one key's K and V, without any scales.
  // How many keys the decode driver looks up at once, when it takes one head at a time.
  int decode_keys_per_lookup;
  // The fewest keys from one strip's start to the next's that a block mask can cause.
  int least_strip_step_keys = kMaxStripKeys;
};

}  // namespace splitcore
