#include "cpu/tiling.h"

#include <algorithm>
#include <bit>

#include "core/dtype.h"
#include "core/integers.h"

namespace splitcore {
namespace {

constexpr int kBlockHeads = 32;

// Shares of the caches, from `splitcore bench` on Zen 3 (32 KiB of L1, 512 KiB of L2).
struct Budgets {
  // Past these bounds little is gained, and a worker's scratch memory would pass 4 MiB.
  explicit Budgets(const CacheSizes& caches)
      : l1(std::clamp(caches.l1_bytes, 32 << 10, 64 << 10)),
        l2(std::clamp(caches.l2_bytes, 256 << 10, 1 << 20)) {}

  // A block's packed queries and totals stay in L2 beside one tile of K and V.
  int block() const { return l2 / 8 * 5; }
  int wide_tile() const { return l2 / 4; }
  int narrow_tile() const { return l2 / 32 * 5; }
  // A step of V, which is read in several passes, stays in L1 while K streams by.
  int narrow_step() const { return l1 / 4 * 5; }

  int l1;
  int l2;
};

int tile_keys(int64_t tile_bytes, int key_bytes, int least) {
  const auto fitting = static_cast<int>(std::bit_floor<uint64_t>(tile_bytes / key_bytes));
  return std::clamp(fitting, least, kMaxStepKeys);
}

// The most rows that keep a worker's scratch memory under 4 MiB. A row has three forms of its
// query, two sums of V in float32 and two in float64. The tiles take the rest, and more when V is
// wide.
int most_block_rows(int qk_width, int v_width) {
  const size_t tile_bytes = (1280 << 10) + size_t{256} * v_width;
  const size_t row_bytes =
      3 * sizeof(float) * qk_width + 2 * (sizeof(float) + sizeof(double)) * v_width;
  return static_cast<int>(((4 << 20) - tile_bytes) / row_bytes);
}

// With several heads, a head's rows may lie a power of two apart, and L1 holds few such rows. Small
// steps then pay, above all for a single panel of four rows, whose passes take half a cache line
// each and have little work to hide a miss.
int narrow_step(const HeadShape& shape, int step_bytes, int key_bytes) {
  if (shape.kv_heads == 1 || shape.group > 8) return tile_keys(step_bytes, key_bytes, 32);
  const bool one_panel_of_four = shape.group == 3 || shape.group == 4;
  return tile_keys(step_bytes / (one_panel_of_four ? 4 : 2), key_bytes, 16);
}

}  // namespace

Tiling::Tiling(const KernelTable& kernels, HeadShape shape, int workers, const CacheSizes& caches,
               const CostTerms& costs)
    : kernels(&kernels), shape(shape) {
  const Budgets budgets(caches);
  const int width = padded(shape.qk_width) + padded(shape.v_width);
  const int float_bytes = width * static_cast<int>(sizeof(float));
  const int stored_bytes =
      width * (shape.kv_format ? 1 : static_cast<int>(traits(shape.dtype).bytes));
  const int panel_rows = kernels.wide[kWidePanels - 1].rows;
  const int wanted_rows = std::clamp(budgets.block() / float_bytes, 96, 512);
  const int most_rows = most_block_rows(padded(shape.qk_width), padded(shape.v_width));
  const int block_rows = std::min(wanted_rows, most_rows) / panel_rows * panel_rows;
  const double slowness = kernels.slowness;
  narrow_step_keys = narrow_step(shape, budgets.narrow_step(), stored_bytes);
  // The plain figures are estimates: those costs are too small a part of any workload to fit.
  model = {
      .workers = workers,
      .narrow_rows = kernels.narrow_rows,
      .panel_rows = panel_rows,
      .block_rows = block_rows,
      .block_heads = std::min(block_rows / 8, kBlockHeads),
      .wide = {.keys = tile_keys(budgets.wide_tile(), float_bytes, 32),
               .row_multiple = kernels.lanes,
               .pair_ns = (width * costs.wide_multiply_add + costs.wide_score) * slowness,
               .key_ns = width * costs.wide_element},
      .narrow = {.keys = tile_keys(budgets.narrow_tile(), stored_bytes, narrow_step_keys),
                 .pair_ns = (width * costs.narrow_multiply_add + costs.narrow_score) * slowness,
                 .key_ns = stored_bytes * costs.narrow_byte},
      .masked_pair_ns = costs.masked_score * slowness,
      .item_ns = 150,
      .item_row_ns = costs.item_row + width * costs.item_element,
      .merge_ns = 1000,
      .merge_row_ns = 20 + 0.3 * shape.v_width,
      .min_share_ns = 8000,
      .merges_own_parts = true,
  };
}

int Tiling::padded(int width) const { return round_up(width, kernels->lanes); }

int Tiling::pitch(int width) {
  constexpr int kLineFloats = kCacheLineBytes / sizeof(float);
  return round_up(width, kLineFloats) | kLineFloats;
}

}  // namespace splitcore
