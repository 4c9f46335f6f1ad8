#include "attention/plan/schedule.h"

#include <gtest/gtest.h>

#include <limits>
#include <map>
#include <tuple>

#include "attention/plan/partition.h"
#include "attention/plan/tile_line.h"
#include "support/random.h"

namespace splitcore {
namespace {

// A small problem on a machine with tiny tiles and arbitrary costs.
struct RandomProblem {
  explicit RandomProblem(int seed) : random(seed), mask(random.mask(20)) {
    for (int64_t count = random.between(1, 3); count > 0; --count) {
      bands.emplace_back(mask, 0, random.between(0, 9), random.between(0, 30));
    }
    workload = {bands, random.between(1, 2), random.between(1, 3), random.one_in(8)};
    const auto cost = [this](int64_t highest) {
      return static_cast<double>(random.between(1, highest));
    };
    model = {.workers = static_cast<int>(random.between(1, 9)),
             .decode_rows = 3,
             .panel_rows = 4,
             .block_rows = 12,
             .block_heads = 2,
             .prefill = {static_cast<int>(random.between(3, 8)), 2, cost(5), cost(9)},
             .decode = {static_cast<int>(random.between(2, 6)), 1, cost(5), cost(9)},
             .masked_pair_ns = cost(2),
             .item_ns = cost(40),
             .item_row_ns = cost(3),
             .merge_ns = cost(random.pick<int64_t>({5, 100, 1000})),
             .merge_row_ns = cost(4),
             .min_share_ns = cost(30)};
  }

  test::Random random;
  Mask mask;
  std::vector<Band> bands;
  Workload workload;
  MachineModel model;
};

TEST(Schedule, CoversEachVisiblePairExactlyOnce) {
  for (int seed = 0; seed < 1500; ++seed) {
    SCOPED_TRACE(seed);
    const RandomProblem problem(seed);
    const int64_t group = problem.workload.group;
    const Schedule schedule = make_schedule(problem.workload, problem.model);
    ASSERT_LE(std::ssize(schedule.worker_items), problem.model.workers);

    std::map<std::tuple<int64_t, int64_t, int64_t, int64_t>, int> visits;
    int64_t next_item = 0;
    for (const Range share : schedule.worker_items) {
      ASSERT_EQ(share.begin, next_item);
      ASSERT_FALSE(share.empty());
      next_item = share.end;
    }
    ASSERT_EQ(next_item, std::ssize(schedule.items));
    for (const auto& [block, tiles, planned, first_partial_row, parts] : schedule.items) {
      const Band& band = problem.bands[block.sequence];
      const KeySet visible = band.coverage(block.queries(group)).by_any;
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        const Range keys = visible.tile(tile, problem.model.tiles(block.is_decode).keys);
        int seen = 0;
        for (int index = 0; index < block.total_rows(); ++index) {
          const int64_t row = block.first_row + index % block.rows;
          for (int64_t key = keys.begin; key < keys.end; ++key) {
            if (!test::sees(problem.mask, band.queries(), band.keys().end, row / group, key))
              continue;
            ASSERT_EQ((++visits[{block.sequence, block.first_head + index / block.rows, row, key}]),
                      1);
            ++seen;
          }
        }
        ASSERT_GT(seen, 0) << "an empty tile is visited";
      }
    }

    int64_t pairs = 0;
    for (const Band& band : problem.bands) {
      for (int64_t query = 0; query < band.queries(); ++query) {
        for (int64_t key = 0; key < band.keys().end; ++key) {
          pairs += test::sees(problem.mask, band.queries(), band.keys().end, query, key) ? 1 : 0;
        }
      }
    }
    ASSERT_EQ(std::ssize(visits), pairs * group * problem.workload.kv_heads);
  }
}

// A share's cost, added up block by block from the items that it would hold.
int64_t cost_by_items(const TileLine& line, const MachineModel& model, Cut from, Cut to) {
  int64_t cost = 0;
  for (Cut at = from; at < to; at = {at.block + 1, 0}) {
    const int64_t whole = line.share_cost({at.block, 0}, {at.block + 1, 0});
    const bool ends_inside = at.block == to.block;
    if (at.unit == 0 && !ends_inside) {
      cost += whole;
      continue;
    }
    const double rows = line.block(at.block).total_rows();
    const auto item = static_cast<int64_t>(model.item_ns + rows * model.item_row_ns);
    const auto merge = static_cast<int64_t>(model.merge_ns + rows * model.merge_row_ns);
    cost += (ends_inside ? item + line.cost_within_block(to) : whole) - line.cost_within_block(at) +
            merge;
  }
  return cost;
}

// The lowest possible cost of the most expensive share, by dynamic programming over every cut.
int64_t least_largest_share(const TileLine& line, const MachineModel& model) {
  std::vector<Cut> cuts;
  for (int64_t block = 0; block < line.end().block; ++block) {
    for (int64_t unit = 0; unit < std::max<int64_t>(line.unit_count(block), 1); ++unit) {
      cuts.push_back({block, unit});
    }
  }
  cuts.push_back(line.end());
  std::vector<int64_t> best(cuts.size(), std::numeric_limits<int64_t>::max());
  best[0] = 0;
  for (int worker = 0; worker < model.workers; ++worker) {
    for (size_t end = cuts.size() - 1; end > 0; --end) {
      for (size_t begin = 0; begin < end; ++begin) {
        if (best[begin] >= best[end]) continue;
        const int64_t share = cost_by_items(line, model, cuts[begin], cuts[end]);
        best[end] = std::min(best[end], std::max(best[begin], share));
      }
    }
  }
  return best.back();
}

TEST(Partition, MatchesTheBruteForceOptimum) {
  int with_splits = 0;
  for (int seed = 0; seed < 1500; ++seed) {
    SCOPED_TRACE(seed);
    const RandomProblem problem(seed);
    const TileLine line(problem.workload, problem.model);
    const std::vector<Cut> cuts = partition(line, problem.model.workers);
    ASSERT_LE(std::ssize(cuts) - 1, problem.model.workers);
    const Schedule schedule = schedule_cuts(line, cuts);
    int64_t largest = 0;
    for (const int64_t cost : schedule.worker_costs) largest = std::max(largest, cost);
    ASSERT_EQ(largest, least_largest_share(line, problem.model));
    with_splits += schedule.merges.empty() ? 0 : 1;
  }
  EXPECT_GT(with_splits, 300);
}

TEST(Schedule, ListsThePartsOfEachSplitBlockInKeyOrder) {
  for (int seed = 0; seed < 1500; ++seed) {
    SCOPED_TRACE(seed);
    const RandomProblem problem(seed);
    const Schedule schedule = make_schedule(problem.workload, problem.model);
    std::vector<Item> parts = schedule.items;
    std::erase_if(parts,
                  [](const Item& item) { return item.first_partial_row == Item::kWholeBlock; });
    ASSERT_EQ(std::ssize(parts), schedule.parts());
    for (const Merge& merge : schedule.merges) {
      ASSERT_GT(merge.parts, 1);
      int64_t next_tile = 0;
      for (int64_t part = 0; part < merge.parts; ++part) {
        const Item& item = parts[merge.first_part + part];
        ASSERT_EQ(item.block, merge.block);
        ASSERT_EQ(item.first_partial_row,
                  merge.first_partial_row + part * merge.block.total_rows());
        ASSERT_EQ(item.tiles.begin, std::exchange(next_tile, item.tiles.end));
      }
    }
  }
}

}  // namespace
}  // namespace splitcore
