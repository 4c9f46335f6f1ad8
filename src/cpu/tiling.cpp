#include "cpu/tiling.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/dtype.h"
#include "core/integers.h"

namespace splitcore {
namespace {

int knob(const char* name, int value) { const char* s = getenv(name); return s ? atoi(s) : value; }

// Sizes and costs come from `splitcore bench` on Zen 3 (32 KiB of L1, 512 KiB of L2).

// A block's packed queries and totals stay in L2 beside one tile of K and V.
const int kBlockBytes = knob("BB", 256) << 10;
const int kWideTileBytes = knob("WT", 128) << 10;
const int kWideMax = knob("WM", 128);
// A narrow tile's V is read in several passes, from L1.
const int kNarrowTileBytes = knob("NT", 32) << 10;
const int kNarrowMax = knob("NM", 128);
const int kBlockHeads = knob("BH", 8);

constexpr double kReadNsPerByte = 0.03;
// Softmax, as the multiply-adds that take as long for one score.
constexpr int kSoftmaxWidth = 12;

int tile_keys(int tile_bytes, int key_bytes, int most) {
  return std::clamp(static_cast<int>(std::bit_floor<unsigned>(tile_bytes / key_bytes)), 32, most);
}

}  // namespace

Tiling::Tiling(const KernelTable& kernels, HeadShape shape, int workers)
    : kernels(&kernels), shape(shape) {
  const int width = padded(shape.qk_width) + padded(shape.v_width);
  const int float_bytes = width * static_cast<int>(sizeof(float));
  const int stored_bytes = width * static_cast<int>(traits(shape.dtype).bytes);
  const int panel_rows = kernels.wide[kWidePanels - 1].rows;
  const double pair_ns = (width + kSoftmaxWidth) * kernels.multiply_add_ns;
  static const int nr = knob("NR", 0);
  model = {
      .workers = workers,
      .narrow_rows = nr ? nr : kernels.narrow_rows,
      .panel_rows = panel_rows,
      .block_rows = std::clamp(kBlockBytes / float_bytes, 96, 512) / panel_rows * panel_rows,
      .block_heads = kBlockHeads,
      .wide = {.keys = tile_keys(kWideTileBytes, float_bytes, kWideMax),
               .row_multiple = kernels.lanes,
               .pair_ns = pair_ns,
               .key_ns = float_bytes * kReadNsPerByte},
      .narrow = {.keys = tile_keys(kNarrowTileBytes, stored_bytes, kNarrowMax),
                 .pair_ns = pair_ns,
                 .key_ns = stored_bytes * kReadNsPerByte},
      .masked_pair_ns = 3 * kernels.multiply_add_ns,
      .item_ns = 150,
      .item_row_ns = 10 + 0.25 * width,
      .merge_ns = 1000,
      .merge_row_ns = 20 + 0.3 * shape.v_width,
      .min_share_ns = 5000,
  };
}

int Tiling::padded(int width) const { return round_up(width, kernels->lanes); }

int Tiling::pitch(int width) {
  constexpr int kLineFloats = kCacheLineBytes / sizeof(float);
  return round_up(width, kLineFloats) | kLineFloats;
}

}  // namespace splitcore
