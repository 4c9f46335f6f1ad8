#include "cpu/tiling.h"

#include <gtest/gtest.h>

#include "cpu/item_runner.h"
#include "support/each_set.h"
#include "support/fake_root.h"

namespace splitcore {
namespace {

TEST(CacheSizes, AreOneThreadsShareOfTheFirstCpu) {
  const std::string cache = "sys/devices/system/cpu/cpu0/cache/index";
  const test::FakeRoot root({{cache + "0/level", "1\n"},
                             {cache + "0/type", "Data\n"},
                             {cache + "0/size", "48K\n"},
                             {cache + "1/level", "1\n"},
                             {cache + "1/type", "Instruction\n"},
                             {cache + "1/size", "32K\n"},
                             {cache + "2/level", "2\n"},
                             {cache + "2/type", "Unified\n"},
                             {cache + "2/size", "2048K\n"},
                             {cache + "2/shared_cpu_map", "0000,01000000,00000001\n"}});
  EXPECT_EQ(read_cache_sizes(root.path).l1_bytes, 48 << 10);
  EXPECT_EQ(read_cache_sizes(root.path).l2_bytes, 1 << 20);
  EXPECT_EQ(read_cache_sizes(root.path / "absent").l2_bytes, CacheSizes{}.l2_bytes);
}

using TilingOnEachIsa = test::OnEachSet;

TEST_P(TilingOnEachIsa, GrowsWithTheCaches) {
  const HeadShape shape{256, 256, DType::kFloat32, {}};
  const Tiling small(active_kernels(), shape, 1, {32 << 10, 256 << 10});
  const Tiling large(active_kernels(), shape, 1, {64 << 10, 1 << 20});
  EXPECT_LT(small.model.block_rows, large.model.block_rows);
  EXPECT_LT(small.model.wide.keys, large.model.wide.keys);
  EXPECT_LT(small.model.narrow.keys, large.model.narrow.keys);
}

TEST_P(TilingOnEachIsa, KeepsScratchUnder4MiBWithAnyCaches) {
  for (const CacheSizes caches : {CacheSizes{1, 1}, CacheSizes{}, CacheSizes{1 << 20, 64 << 20}}) {
    for (int qk_width = 16; qk_width <= kMaxWidth; qk_width += 16) {
      for (const int v_width : {1, 128, 512, qk_width, 1024}) {
        const HeadShape shape{qk_width, v_width, DType::kBFloat16, Format::kInt8};
        Arena counter;
        const Tiling tiling(active_kernels(), shape, 1, caches);
        const ItemRunner runner(counter, tiling, tiling.model.block_rows);
        ASSERT_LE(counter.buffer_bytes(), 4 << 20) << qk_width << " and " << v_width;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Sets, TilingOnEachIsa, test::OnEachSet::all(), test::OnEachSet::name);

}  // namespace
}  // namespace splitcore
