#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "core/integers.h"
#include "runtime/arena.h"

namespace splitcore {

// One queue of item indices for each worker of a plan, from which any number of tasks take items at
// once. Each item is taken exactly once, and no call waits for another task.
//
// A task takes its own workers' items from the front, and other workers' items from the back. So a
// slow task loses only the end of its share, and the rest runs on the same thread in every call.
//
// Two levels of bits record which queues still hold items. A task that looks for work reads these,
// and never visits the queues that have been emptied. The total cost of a run is therefore
// proportional to its items, workers and tasks, and not to its tasks times its workers.
//
// The object only points to its state, which is in the arena, so its copies share the queues.
class WorkQueues {
 public:
  // `most_workers` is at most kMaxWorkers.
  WorkQueues(Arena& arena, int most_workers);

  // Fills worker i's queue with `worker_items[i]`, which is borrowed. No task may be running.
  void fill(std::span<const Range> worker_items);

  // False once every item has been taken.
  bool may_hold_items() const { return open_groups_->bits.load(std::memory_order_relaxed) != 0; }

  // Takes the first item that is left in the worker's queue.
  std::optional<int64_t> take_first(int worker) const;
  // Takes the last item of the nearest queue before the worker's that has one. The search wraps
  // around, and returns nothing only if all queues are empty.
  std::optional<int64_t> steal_before(int worker) const;

  // Calls run(item) for the items of the workers that fall to one of `tasks` tasks, and then for
  // any that other tasks have not yet started. It returns early if `run` returns false.
  template <class Run>
  void drain(int task, int tasks, const Run& run) const {
    const Range own = even_piece(std::ssize(worker_items_), tasks, task);
    const auto first_worker = static_cast<int>(own.begin);
    for (int worker = first_worker; worker < own.end; ++worker) {
      while (const std::optional<int64_t> item = take_first(worker)) {
        if (!run(*item)) return;
      }
    }
    while (const std::optional<int64_t> item = steal_before(first_worker)) {
      if (!run(*item)) return;
    }
  }

 private:
  static constexpr int kGroupWorkers = 64;

  // Tasks on different cores write these words, so each has a cache line to itself.
  struct alignas(kCacheLineBytes) Word {
    std::atomic<uint64_t> bits;
  };

  enum class End : bool { kFront, kBack };

  std::optional<int64_t> take(int worker, End end) const;
  std::optional<int> open_worker_before(int worker) const;
  // These clear the bit of an empty queue, and of a group of empty queues.
  void close_worker(int worker) const;
  void close_group(int group) const;

  std::span<const Range> worker_items_;
  // For each worker, the attempts to take from its queue: at the front in the low 32 bits, and at
  // the back in the high 32.
  Word* attempts_;
  Word* open_workers_;  // For each group of workers, a bit for each queue that may hold items.
  Word* open_groups_;   // One word, with a bit for each group that may have such a queue.
};

}  // namespace splitcore
