// Runs both of Ascend's planners on random sizes, from the smallest to beyond every limit. Under
// the sanitizers, these tests also show that no arithmetic overflows.
#include "ascend/planners.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "splitcore/error.h"
#include "support/random.h"

namespace splitcore::ascend {
namespace {

// A random number from 1 to 2^bits, spread evenly over the powers of two.
int64_t up_to_bits(test::Random& random, int bits) {
  const int64_t highest = int64_t{1} << random.between(0, bits);
  return random.between(std::max<int64_t>(highest / 2, 1), highest);
}

TEST(AscendPlan, EndsRiseAtAnySize) {
  int planned = 0;
  for (int seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const auto edge = [&] {
      return random.pick<int64_t>({std::numeric_limits<int64_t>::min(), 0, up_to_bits(random, 33),
                                   -up_to_bits(random, 33), std::numeric_limits<int64_t>::max()});
    };
    const AscendBatch batch{.batch = random.between(1, 3),
                            .kv_heads = random.between(1, 3),
                            .group_size = up_to_bits(random, 4),
                            .queries = {up_to_bits(random, 32)},
                            .keys = {up_to_bits(random, 32)},
                            .has_mask = true,
                            .sparse_mode = random.between(0, 4),
                            .pre_tokens = edge(),
                            .next_tokens = edge()};
    const AscendTiles tiles{batch.queries.len.value_or(0) / up_to_bits(random, 5) + 1,
                            up_to_bits(random, 31), random.one_in(2)};
    const AscendCores cores{up_to_bits(random, 8), 2, up_to_bits(random, 31)};
    try {
      const AscendPlan plan = ascend_plan(batch, tiles, cores);
      ASSERT_LE(std::ssize(plan.core_ends), cores.cores);
      ASSERT_TRUE(std::ranges::is_sorted(plan.core_ends));
      ASSERT_TRUE(std::ranges::is_sorted(plan.reducer_ends));
      ASSERT_LE(plan.reducer_ends.size(), 2 * plan.core_ends.size());
      ++planned;
    } catch (const Error&) {
      continue;
    }
  }
  EXPECT_GT(planned, 500);
}

TEST(AscendSplitPlan, UsesSomeOfTheCoresAtAnySize) {
  int planned = 0;
  for (int seed = 0; seed < 20000; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    Cuts cuts{.axis = 1};
    const int64_t common = random.one_in(3) ? up_to_bits(random, 24) : 0;
    int64_t length = 0;
    for (int64_t count = up_to_bits(random, 6); count > 0; --count) {
      length += cuts.sizes.emplace_back(common > 0 ? common : up_to_bits(random, seed % 50) - 1);
    }
    const int64_t rows = up_to_bits(random, 30) - 1;
    const int64_t cores = up_to_bits(random, 12);
    try {
      const AscendSplitPlan plan =
          ascend_split_plan({rows, length, up_to_bits(random, 4)}, 1 << random.between(0, 3), cuts,
                            cores, up_to_bits(random, 40));
      ASSERT_LE(plan.used_cores, cores);
      ASSERT_GE(plan.used_cores, rows > 0 && length > 0 ? 1 : 0);
      ++planned;
    } catch (const Error&) {
      continue;
    }
  }
  EXPECT_GT(planned, 10000);
}

}  // namespace
}  // namespace splitcore::ascend
