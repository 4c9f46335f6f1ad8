// The shapes of the GPU's kernels, which its machine model and the kernels both go by.
#pragma once

#include <optional>

#include "runtime/cuda/thread_block.h"
#include "splitcore/tensor.h"

namespace splitcore {

// The scores that a block of threads holds at once. Its warps part the rows, then the keys, and
// any that are left part V's columns.
struct BlockTile {
  int rows;
  int keys;
  int row_warps = 1;
  int key_warps = 1;
};

// One tensor-core kernel. Narrower heads are padded with zeros.
struct TensorTiles {
  int qk_width;
  int v_width;
  BlockTile prefill;
  BlockTile decode;
};

// They compile without spills (nvcc 13.0; 64 keys at width 128 do not) and fit in the 99 KiB of
// shared memory that all GPUs from compute capability 8.0 have. None was chosen by timing.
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

// An index of `kTensorTiles`, or none for the plain kernel.
constexpr std::optional<int> tensor_kernel_for(DType dtype, int64_t qk_width, int64_t v_width) {
  for (int index = 0; dtype != DType::kFloat32 && index < kTensorKernels; ++index) {
    const TensorTiles& tiles = kTensorTiles[index];
    if (qk_width <= tiles.qk_width && v_width <= tiles.v_width) return index;
  }
  return std::nullopt;
}

}  // namespace splitcore
