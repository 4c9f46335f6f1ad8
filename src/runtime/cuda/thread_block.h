// The size of a thread block, which is the same for every kernel.
#pragma once

namespace splitcore {

inline constexpr int kWarpLanes = 32;
inline constexpr int kBlockWarps = 4;
inline constexpr int kBlockThreads = kBlockWarps * kWarpLanes;
// A block's registers and shared memory are sized so that this many fit on a multiprocessor. On a
// GPU where only one fits, equal shares still run as two equal waves.
inline constexpr int kBlocksPerMultiprocessor = 2;

}  // namespace splitcore
