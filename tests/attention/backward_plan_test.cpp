#include "attention/backward/backward_plan.h"

#include <gtest/gtest.h>

#include <numeric>
#include <utility>

#include "attention/cpu/tiling.h"
#include "support/random.h"

namespace splitcore {
namespace {

MachineModel model_for(int workers) {
  return Tiling(active_set(), {.qk_width = 128, .v_width = 128, .kv_format = {}})
      .machine_model(workers);
}

TEST(BackwardPlan, GivesEachVisiblePairToOneItemAndEachRowToOneItemOfARound) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const Mask mask = random.mask(100);
    const int64_t queries = random.between(0, 150);
    const int64_t keys = random.between(0, 150);
    const int64_t group = random.between(1, 3);
    const Band band(mask, 0, queries, keys);
    std::vector<int> visits(queries * group * keys);
    std::vector<int> writes(keys);
    for (const Round& round :
         plan_backward({{&band, 1}, 1, group}, model_for(random.pick({1, 3, 64})), {16, 48})) {
      int64_t end_row = 0;
      for (const BackwardItem& item : round.items) {
        const Range range = item.range.keys;
        ASSERT_GE(item.rows.begin, std::exchange(end_row, item.rows.end));
        for (int64_t row = item.rows.begin; row < item.rows.end; ++row) {
          int seen = 0;
          for (int64_t key = range.begin; key < range.end; ++key) {
            ++visits[row * keys + key];
            seen += test::sees(mask, queries, keys, row / group, key) ? 1 : 0;
          }
          ASSERT_GT(seen, 0);
        }
      }
      const Range range = round.items.front().range.keys;
      ASSERT_EQ(round.slots(), round.items.size() > 1 ? std::ssize(round.items) : 0);
      for (int64_t key = range.begin; key < range.end; ++key) ++writes[key];
    }
    ASSERT_EQ(writes, std::vector<int>(keys, 1));
    for (int64_t pair = 0; pair < std::ssize(visits); ++pair) {
      if (test::sees(mask, queries, keys, pair / keys / group, pair % keys)) {
        ASSERT_EQ(visits[pair], 1);
      }
    }
  }
}

// The share of the time that the workers are busy, if each round lasts as long as its largest
// share.
double busy_share(const Mask& mask, const std::vector<int64_t>& lens, int64_t kv_heads,
                  int64_t group, int workers) {
  std::vector<Band> bands;
  bands.reserve(lens.size());
  for (const int64_t length : lens) bands.emplace_back(mask, 0, length, length);
  int64_t work = 0;
  int64_t time = 0;
  for (const Round& round :
       plan_backward({bands, kv_heads, group}, model_for(workers), {96, 576})) {
    work = std::accumulate(round.worker_costs.begin(), round.worker_costs.end(), work);
    time += std::ranges::max(round.worker_costs);
    EXPECT_LE(round.slots(), 2 * workers);
  }
  return static_cast<double>(work) / static_cast<double>(time * workers);
}

TEST(BackwardPlan, KeepsEveryWorkerBusy) {
  for (const int workers : {2, 7, 64}) {
    SCOPED_TRACE(workers);
    EXPECT_GT(busy_share(Mask::causal(), {8192}, 1, 8, workers), 0.95);
    EXPECT_GT(busy_share(Mask::causal(), {4000, 17, 900, 0, 2500, 130}, 2, 4, workers), 0.95);
    EXPECT_GT(busy_share({.left = 511, .right = 0}, {8192}, 8, 4, workers), 0.95);
  }
}

}  // namespace
}  // namespace splitcore
