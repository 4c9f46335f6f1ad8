#include "attention/cpu/tiling.h"

#include <gtest/gtest.h>

#include "attention/cpu/item_runner.h"
#include "support/each_set.h"

namespace splitcore {
namespace {

using TilingOnEachIsa = test::OnEachSet;

TEST_P(TilingOnEachIsa, GrowsWithTheCaches) {
  const HeadShape shape{256, 256, DType::kFloat32, {}};
  const Tiling small(active_set(), shape, {32 << 10, 256 << 10});
  const Tiling large(active_set(), shape, {64 << 10, 1 << 20});
  EXPECT_LT(small.block_rows, large.block_rows);
  EXPECT_LT(small.prefill_tile_keys, large.prefill_tile_keys);
  EXPECT_LT(small.decode_tile_keys, large.decode_tile_keys);
}

void expect_memory_under_4_mib(const CpuProfile& profile) {
  SCOPED_TRACE(profile.name);
  for (const CacheSizes caches : {CacheSizes{1, 1}, CacheSizes{}, CacheSizes{1 << 20, 64 << 20}}) {
    for (int qk_width = 16; qk_width <= kMaxWidth; qk_width += 16) {
      for (const int v_width : {1, 128, 512, qk_width, 1024}) {
        const HeadShape shape{qk_width, v_width, DType::kBFloat16, Format::kInt8};
        Arena counter;
        const Tiling tiling(active_set(), shape, caches, profile);
        const ItemRunner runner(counter, tiling, tiling.block_rows);
        // Both ends of a share may cut a block, and `subdivide_share` adds further cuts.
        const int partial_rows = 2 * tiling.block_rows + tiling.machine_model(1).spare_partial_rows;
        const size_t partial_bytes = sizeof(float) * partial_rows * tiling.padded(v_width);
        ASSERT_GE(tiling.block_rows, tiling.panel_rows);
        ASSERT_LE(counter.buffer_bytes() + partial_bytes, 4 << 20)
            << qk_width << " and " << v_width;
      }
    }
  }
}

TEST_P(TilingOnEachIsa, KeepsMemoryUnder4MiBWithAnyCachesAndProfile) {
  constexpr CpuModel kZen3{Vendor::kAmd, 0x19, 1};
  constexpr CpuModel kZen5{Vendor::kAmd, 0x1A, 2};
  for (const CpuModel& cpu : {CpuModel{}, kZen3, kZen5}) {
    expect_memory_under_4_mib(find_profile(cpu, active_set().unit));
  }
}

INSTANTIATE_TEST_SUITE_P(Sets, TilingOnEachIsa, test::OnEachSet::all(), test::OnEachSet::name);

}  // namespace
}  // namespace splitcore
