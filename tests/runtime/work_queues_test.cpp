#include "runtime/work_queues.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <thread>
#include <vector>

#include "core/stated_limits.h"
#include "support/random.h"

namespace splitcore {
namespace {

// Queues of the given lengths, with the memory that they need.
struct FilledQueues {
  explicit FilledQueues(const std::vector<int64_t>& lengths)
      : workers(static_cast<int>(lengths.size())),
        memory(bytes_for(workers)),
        arena(memory.data()),
        queues(arena, workers) {
    for (const int64_t length : lengths) {
      worker_items.push_back({items, items + length});
      items += length;
    }
    queues.fill(worker_items);
  }

  static size_t bytes_for(int workers) {
    Arena counter;
    const WorkQueues measured(counter, workers);
    return counter.buffer_bytes();
  }

  int workers;
  int64_t items = 0;
  std::vector<Range> worker_items;
  std::vector<std::byte> memory;
  Arena arena;
  WorkQueues queues;
};

TEST(WorkQueues, AThiefTakesOnlyTheEndOfAShare) {
  const FilledQueues filled({4, 1});
  const WorkQueues& queues = filled.queues;
  EXPECT_EQ(queues.take_first(1), 4);
  EXPECT_EQ(queues.take_first(1), std::nullopt);
  EXPECT_EQ(queues.steal_before(1), 3);
  EXPECT_EQ(queues.take_first(0), 0);
  EXPECT_EQ(queues.take_first(0), 1);
  EXPECT_TRUE(queues.may_hold_items());
  EXPECT_EQ(queues.steal_before(1), 2);
  EXPECT_FALSE(queues.may_hold_items());
  EXPECT_EQ(queues.take_first(0), std::nullopt);
  EXPECT_EQ(queues.steal_before(1), std::nullopt);
}

TEST(WorkQueues, AThiefStartsWithItsNeighbourAndReachesEveryWorker) {
  for (const int workers : {1, 2, 63, 64, 65, 200, kMaxWorkers}) {
    for (const int thief : {0, workers / 2, workers - 1}) {
      const FilledQueues filled(std::vector<int64_t>(workers, 1));
      for (int turn = 1; turn <= workers; ++turn) {
        ASSERT_EQ(filled.queues.steal_before(thief), (thief + workers - turn) % workers);
      }
      ASSERT_FALSE(filled.queues.may_hold_items());
    }
  }
}

TEST(WorkQueues, ThreadsTakeEachItemOnce) {
  constexpr int kThreads = 4;
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    std::vector<int64_t> lengths(random.pick<int64_t>({4, 70, 1000}));
    for (int64_t& length : lengths) length = random.between(0, 100'000 / std::ssize(lengths));
    const FilledQueues filled(lengths);
    std::vector<std::vector<int64_t>> taken(kThreads);
    const auto take_items = [&](int task) {
      const Range own = even_piece(filled.workers, kThreads, task);
      const auto first = static_cast<int>(own.begin);
      for (int worker = first; worker < own.end; ++worker) {
        while (const auto item = filled.queues.take_first(worker)) taken[task].push_back(*item);
      }
      while (const auto item = filled.queues.steal_before(first)) taken[task].push_back(*item);
    };
    std::vector<std::thread> threads(kThreads);
    for (int task = 0; task < kThreads; ++task) threads[task] = std::thread(take_items, task);
    for (std::thread& thread : threads) thread.join();

    std::vector<int64_t> all;
    for (const std::vector<int64_t>& items : taken)
      all.insert(all.end(), items.begin(), items.end());
    std::ranges::sort(all);
    std::vector<int64_t> expected(filled.items);
    std::iota(expected.begin(), expected.end(), 0);
    ASSERT_EQ(all, expected);
  }
}

}  // namespace
}  // namespace splitcore
