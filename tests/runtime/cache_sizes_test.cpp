#include "runtime/cache_sizes.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace splitcore
