// Tests that a CPU plan's shares stay balanced when a run's sequences are shorter than planned.
#include "attention/geometry/moved_cuts.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "attention/attention_plan.h"
#include "support/random.h"

namespace splitcore {
namespace {

// Keys in a prefix and a window, either of which may be empty.
KeySet random_keys(test::Random& random) {
  const int64_t prefix = random.one_in(2) ? 0 : random.between(0, 100);
  const int64_t begin = random.between(0, 300);
  return KeySet::of({0, prefix}, {begin, begin + random.between(0, 900)});
}

TEST(MovedCuts, TakeEachKeyOnceAndInOrder) {
  for (int seed = 0; seed < 5000; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const CutRule rule = random.one_in(3) ? CutRule::kFixed : CutRule::kProportional;
    const auto tile_keys = random.pick<int64_t>({16, 64});
    const KeySet in_plan = random_keys(random);
    const KeySet visible = random.one_in(5) ? in_plan : random_keys(random);
    const PlannedBlock planned{static_cast<int32_t>(in_plan.tile_count(tile_keys)),
                               static_cast<int32_t>(in_plan.size())};
    int64_t taken = 0;
    Range tiles;
    do {
      tiles = {tiles.end, std::min<int64_t>(tiles.end + random.between(1, 9), planned.tiles)};
      const KeySet keys = keys_in_run(tiles, planned, visible, tile_keys, rule);
      for (const Range run : {keys.prefix, keys.window}) {
        if (run.empty()) continue;
        ASSERT_TRUE(visible.contains(run));
        ASSERT_EQ(visible.count_before(run.begin), taken);
        taken += run.size();
      }
      // The bound that `ItemRunner::rows_to_merge` relies on.
      if (rule == CutRule::kProportional && visible.size() <= in_plan.size()) {
        ASSERT_LE(keys.tile_count(tile_keys), tiles.size() + 2);
      }
    } while (tiles.end < planned.tiles);
    ASSERT_EQ(taken, visible.size());
  }
}

// The modelled time of each worker's tiles in a run with these lengths: their arithmetic and their
// reading of K and V.
struct Shares {
  Shares(const AttentionPlan& plan, const std::vector<int64_t>& kv_lens) {
    const Problem& problem = plan.problem();
    const Schedule& schedule = plan.passes().main;
    const int64_t group = plan.shape().group;
    for (const Range items : schedule.worker_items) {
      double& share = times_ns.emplace_back();
      for (const Item& item : std::span(schedule.items).subspan(items.begin, items.size())) {
        const RowBlock& block = item.block;
        const Band band(problem.mask, block.sequence, problem.q_lens[block.sequence],
                        kv_lens[block.sequence]);
        const Range queries = block.queries(group);
        const KeySet visible = band.coverage(queries).by_any;
        const TileModel& tiles = plan.model().tiles(block.is_decode);
        const Range keys =
            keys_in_run(item.tiles, item.planned, visible, tiles.keys, schedule.cut_rule).window;
        if (keys.empty()) continue;
        const int64_t query_pairs =
            band.pairs_before(queries, keys.end) - band.pairs_before(queries, keys.begin);
        const double keys_per_query =
            static_cast<double>(query_pairs) / static_cast<double>(queries.size());
        const double all_rows_ns = round_up(block.rows, tiles.row_multiple) * tiles.pair_ns;
        share += block.heads *
                 (keys_per_query * all_rows_ns + static_cast<double>(keys.size()) * tiles.key_ns);
        const double key_ns = block.heads * (all_rows_ns + tiles.key_ns);
        tile_ns = std::max(tile_ns, tiles.keys * key_ns);
        rounding_ns = std::max(rounding_ns, kMovedCutKeys * key_ns);
        keys_read += block.heads * keys.size();
      }
    }
  }

  double largest() const { return std::ranges::max(times_ns); }
  double mean() const {
    return std::reduce(times_ns.begin(), times_ns.end()) / static_cast<double>(times_ns.size());
  }

  std::vector<double> times_ns;
  double tile_ns = 0;      // The time of the largest tile.
  double rounding_ns = 0;  // The most that a share gains from the rounding of its moved cuts.
  int64_t keys_read = 0;   // Over all KV heads.
};

Problem decode_problem(const std::vector<int64_t>& kv_lens) {
  return {.q_lens = std::vector<int64_t>(kv_lens.size(), 1),
          .kv_lens = kv_lens,
          .q_heads = 32,
          .kv_heads = 8,
          .head_dim = 128,
          .dtype = DType::kBFloat16,
          .mask = Mask::causal()};
}

TEST(MovedCuts, KeepAllWorkersBusyInAMuchShorterRun) {
  const AttentionPlan plan(decode_problem({32768}), Device::kCpu, 16);
  const Shares shares(plan, {2000});
  ASSERT_EQ(shares.times_ns.size(), 16);
  EXPECT_GT(std::ranges::min(shares.times_ns), 0);
  EXPECT_EQ(shares.keys_read, 2000 * 8);
  EXPECT_LE(shares.largest(), shares.mean() + shares.tile_ns);
}

TEST(MovedCuts, KeepTheLargestShareNearTheMeanWhenAllSequencesShrinkAlike) {
  for (int seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    std::vector<int64_t> lens(random.pick<int64_t>({1, 1, 2, 5, 16, 64}));
    for (int64_t& keys : lens)
      keys = random.between(1000, random.pick<int64_t>({4000, 32768, 131072}));
    Problem problem = decode_problem(lens);
    problem.q_lens.assign(lens.size(), random.pick<int64_t>({1, 1, 1, 4, 16}));
    if (random.one_in(3)) {
      for (int64_t& queries : problem.q_lens) queries = random.pick<int64_t>({1, 1, 4, 16});
    }
    problem.kv_heads = random.pick<int64_t>({1, 2, 8});
    problem.q_heads = problem.kv_heads * random.pick<int64_t>({1, 4, 8});
    problem.head_dim = random.pick<int64_t>({64, 128});
    const AttentionPlan plan(problem, Device::kCpu, random.pick<int>({2, 7, 16, 64}));
    const int64_t thousandths = random.pick<int64_t>({900, 500, 200, 61, 20});
    for (int64_t& keys : lens) keys = keys * thousandths / 1000;
    const Shares shares(plan, lens);
    ASSERT_LE(shares.largest(),
              shares.mean() + std::max(0.1 * shares.mean(), shares.tile_ns + shares.rounding_ns));
  }
}

TEST(Subdivide, EndsALongShareInSmallItems) {
  const AttentionPlan plan(decode_problem({131072}), Device::kCpu, 2);
  const Schedule& schedule = plan.passes().main;
  ASSERT_EQ(schedule.worker_items.size(), 2);
  for (const Range items : schedule.worker_items) {
    ASSERT_EQ(items.size(), 4);
    const auto tiles = [&](int index) { return schedule.items[items.begin + index].tiles.size(); };
    EXPECT_NEAR(tiles(0), 2 * tiles(1), 4);
    EXPECT_NEAR(tiles(1), 2 * tiles(2), 4);
    EXPECT_NEAR(tiles(2), tiles(3), 2);
  }
}

TEST(Subdivide, CutsBlocksOfManyRowsAsOftenAsMemoryAllows) {
  // The shares are so long that a cut adds little to their cost, even with bfloat16 dot products.
  Problem mla = decode_problem({524288});
  mla.q_heads = 128;
  mla.kv_heads = 1;
  mla.head_dim = 576;
  mla.v_dim = 512;
  Problem chunk = decode_problem({524288});
  chunk.q_lens = {64};
  for (const Problem& problem : {mla, chunk}) {
    const AttentionPlan plan(problem, Device::kCpu, 16);
    for (const Range items : plan.passes().main.worker_items) EXPECT_GE(items.size(), 2);
    EXPECT_LE(plan.workspace_bytes(), 16 * (4 << 20));
  }
}

TEST(Subdivide, LeavesShortSharesAndLoneWorkersWhole) {
  EXPECT_EQ(AttentionPlan(decode_problem({131072}), Device::kCpu, 1).passes().main.items.size(), 1);
  Problem problem = decode_problem({1024});
  problem.q_heads = problem.kv_heads = 1;
  EXPECT_EQ(AttentionPlan(problem, Device::kCpu, 2).passes().main.items.size(), 2);
}

}  // namespace
}  // namespace splitcore
