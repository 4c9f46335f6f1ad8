// The size of a thread block, which is the same for every kernel.
#pragma once

namespace splitcore {

inline constexpr int kWarpLanes = 32;
inline constexpr int kBlockWarps = 4;
inline constexpr int kBlockThreads = kBlockWarps * kWarpLanes;
// The attention kernels' registers and shared memory are sized so that this many thread blocks fit
// on a multiprocessor. On a GPU where only one fits, the work is still balanced: the workers have
// equal shares, so they run as two equal waves.
inline constexpr int kBlocksPerMultiprocessor = 2;

}  // namespace splitcore
