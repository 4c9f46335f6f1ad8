// Tests the scanning of a block mask's bits against the booleans themselves, and the balance of
// plans that have such a mask.
#include "attention/plan/block_mask.h"

#include <gtest/gtest.h>

#include <numeric>

#include "attention/backward/backward_plan.h"
#include "attention/cpu/tiling.h"
#include "support/random_blocks.h"

namespace splitcore {
namespace {

TEST(KeptKeys, AgreeWithTheBooleans) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    constexpr int64_t kQueries = 40;
    constexpr int64_t kSlots = 400;
    Problem problem{.q_lens = {kQueries}, .kv_lens = {kSlots}, .q_heads = 4, .kv_heads = 2};
    test::RandomBlocks blocks;
    blocks.draw(random, {1, 4, kQueries, kSlots}, 2, problem.mask);
    const BlockMask mask(problem);
    BlockGrid grid = mask.planned_grid();
    grid.index = {.by_slot = true, .shared_keys = random.pick({0, 70})};

    const SequenceStarts starts{random.between(0, 9), random.between(0, 99)};
    const auto draw_range = [&](int64_t end, int64_t longest) {
      const int64_t begin = random.between(0, end - 1);
      return Range{begin, std::min(end, begin + random.between(1, longest))};
    };
    const RowRectangle rows{0, draw_range(4, 3), draw_range(kQueries - starts.q, 3)};
    const Range keys = draw_range(kSlots - starts.kv, kSlots);
    const KeptKeys kept = grid.kept_for(rows, starts);

    std::vector<bool> in_runs(kSlots);
    int64_t runs = 0;
    kept.for_each_run(keys, [&](Range run) {
      ++runs;
      std::fill(in_runs.begin() + run.begin, in_runs.begin() + run.end, true);
    });
    int64_t by_any = 0;
    int64_t by_all = 0;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const int64_t column = key < grid.index.shared_keys ? key : key + starts.kv;
      int64_t keepers = 0;
      for (int64_t head = rows.heads.begin; head < rows.heads.end; ++head) {
        for (int64_t query = rows.queries.begin; query < rows.queries.end; ++query) {
          keepers += blocks.keep(0, head, query + starts.q, column) ? 1 : 0;
        }
      }
      ASSERT_EQ(in_runs[key], keepers > 0) << key;
      by_any += keepers > 0 ? 1 : 0;
      by_all += keepers == rows.heads.size() * rows.queries.size() ? 1 : 0;
    }
    EXPECT_EQ(kept.count({{}, keys}).keys, by_any);
    if (grid.index.shared_keys == 0) {
      EXPECT_EQ(kept.count({{}, keys}).runs, runs);
    }
    EXPECT_EQ(kept.all_keep(keys), by_all == keys.size());
    EXPECT_EQ(kept.agree_on(keys), by_all == by_any);
  }
}

// A problem in which a few rows of blocks keep nearly everything, and most keep almost nothing.
struct UnevenProblem {
  static constexpr int64_t kTokens = 16384;
  static constexpr int64_t kSide = kTokens / 128;

  UnevenProblem() : blocks(DType::kBool, {1, 4, kSide, kSide}) {
    test::Random random(0);
    for (int64_t row = 0; row < 4 * kSide; ++row) {
      const int64_t percent = random.one_in(20) ? 95 : 2;
      for (bool& kept : blocks.all<bool>().subspan(row * kSide, kSide)) {
        kept = random.between(1, 100) <= percent;
      }
    }
    problem.mask = {.blocks = blocks.view(), .block_size = BlockSize{128, 128}};
  }

  test::Tensor blocks;
  Problem problem{
      .q_lens = {kTokens}, .kv_lens = {kTokens}, .q_heads = 4, .kv_heads = 2, .head_dim = 128};
};

double total_of(const std::vector<int64_t>& costs) {
  return std::accumulate(costs.begin(), costs.end(), 0.0);
}

TEST(BlockMask, SharesAreEvenAndCostOnlyTheKeptBlocks) {
  UnevenProblem uneven;
  const std::vector<int64_t> costs = Plan(uneven.problem, {.workers = 64}).worker_costs();
  EXPECT_LT(std::ranges::max(costs), 1.03 * total_of(costs) / 64);

  const double density = BlockMask(uneven.problem).density();
  uneven.problem.mask = {};
  const double dense = total_of(Plan(uneven.problem, {.workers = 64}).worker_costs());
  EXPECT_NEAR(total_of(costs) / dense, density, density / 5);
}

TEST(BlockMask, AGpuPaysAWholeTileForEachShortRun) {
  test::Tensor blocks(DType::kBool, {256});
  Problem problem{.q_lens = {4096},
                  .kv_lens = {4096},
                  .q_heads = 1,
                  .kv_heads = 1,
                  .head_dim = 128,
                  .dtype = DType::kBFloat16};
  const auto cost = [&] { return total_of(Plan(problem, {Device::kCuda, 1}).worker_costs()); };
  const double dense = cost();
  // A tile has 48 keys, so every third block of 16 takes as many tiles as all of them do.
  for (int column = 0; column < 256; column += 3) blocks.all<bool>()[column] = true;
  problem.mask = {.blocks = blocks.view(), .block_size = BlockSize{16, 16}};
  EXPECT_NEAR(cost() / dense, 1, 0.02);
}

TEST(BlockMask, BackwardSharesHaveEqualNumbersOfKeptPairs) {
  constexpr int kWorkers = 7;
  UnevenProblem uneven;
  const BlockMask mask(uneven.problem);
  const Band band(Mask{}, 0, UnevenProblem::kTokens, UnevenProblem::kTokens);
  const MachineModel model =
      Tiling(active_set(), HeadShape::of(uneven.problem)).machine_model(kWorkers);
  const Round round = plan_backward({{&band, 1}, 2, 2, false, &mask}, model, {128, 4096}).front();
  std::vector<int64_t> pairs;
  for (const Range items : round.worker_items) {
    int64_t& own = pairs.emplace_back();
    for (const BackwardItem& item : std::span(round.items).subspan(items.begin, items.size())) {
      for (int64_t row = item.rows.begin; row < item.rows.end; ++row) {
        const bool* const kept =
            uneven.blocks.row<bool>(0, int64_t{2} * item.range.kv_head + row % 2, row / 2 / 128);
        own +=
            std::count(kept + item.range.keys.begin / 128, kept + item.range.keys.end / 128, true);
      }
    }
  }
  EXPECT_LT(std::ranges::max(pairs), 1.1 * total_of(pairs) / kWorkers);
}

}  // namespace
}  // namespace splitcore
