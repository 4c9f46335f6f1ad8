// The tile sizes of the GPU's attention kernels. Both the kernels and the planner's model use them.
#pragma once

#include <optional>

#include "runtime/cuda/thread_block.h"
#include "splitcore/tensor.h"

namespace splitcore {

// The rows and keys whose scores a thread block holds at once. The rows are divided between
// `row_warps` warps and the keys between `key_warps`. If the thread block has more warps than the
// product of those, V's columns are divided as well.
struct BlockTile {
  int rows;
  int keys;
  int row_warps = 1;
  int key_warps = 1;
};

// The widths and tiles of one tensor-core kernel. Narrower heads are padded with zeros.
struct TensorTiles {
  int qk_width;
  int v_width;
  BlockTile prefill;
  BlockTile decode;
};

// These sizes compile without register spills under nvcc 13.0. (At width 128, a prefill tile of 64
// keys would spill.) They also fit in the 99 KiB of shared memory that every GPU of compute
// capability 8.0 or more has. None was chosen by timing.
inline constexpr TensorTiles kTensorTiles[] = {
    {64, 64, {.rows = 128, .keys = 64, .row_warps = 4}, {.rows = 16, .keys = 128, .key_warps = 4}},
    {128,
     128,
     {.rows = 128, .keys = 48, .row_warps = 4},
     {.rows = 16, .keys = 128, .key_warps = 4}},
    {256, 256, {.rows = 64, .keys = 32, .row_warps = 4}, {.rows = 16, .keys = 64, .key_warps = 4}},
    {576, 512, {.rows = 32, .keys = 16, .row_warps = 2}, {.rows = 16, .keys = 32, .key_warps = 2}},
};
inline constexpr int kTensorKernels = sizeof kTensorTiles / sizeof(TensorTiles);

inline constexpr BlockTile kPlainTile{.rows = 16, .keys = 32, .row_warps = 4};

// The index of the first entry of `kTensorTiles` that is wide enough. Returns nothing if there is
// none or the dtype is float32, and the plain kernel must run.
constexpr std::optional<int> tensor_kernel_for(DType dtype, int64_t qk_width, int64_t v_width) {
  for (int index = 0; dtype != DType::kFloat32 && index < kTensorKernels; ++index) {
    const TensorTiles& tiles = kTensorTiles[index];
    if (qk_width <= tiles.qk_width && v_width <= tiles.v_width) return index;
  }
  return std::nullopt;
}

}  // namespace splitcore
