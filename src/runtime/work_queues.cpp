#include "runtime/work_queues.h"

#include <algorithm>
#include <bit>
#include <memory>

#include "core/stated_limits.h"

namespace splitcore {
namespace {

// The queues pass only indices between tasks, and no data, so they need no ordering.
constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

constexpr uint64_t bit(int index) { return uint64_t{1} << index; }

// A word whose lowest `count` bits are set, for a count from 0 to 64.
constexpr uint64_t low_bits(int count) { return count == 64 ? ~uint64_t{0} : bit(count) - 1; }

constexpr int highest_bit(uint64_t bits) { return static_cast<int>(std::bit_width(bits)) - 1; }

}  // namespace

WorkQueues::WorkQueues(Arena& arena, int most_workers)
    : attempts_(arena.take<Word>(most_workers)),
      open_workers_(arena.take<Word>(ceil_div(most_workers, kGroupWorkers))),
      open_groups_(arena.take<Word>(1)) {
  static_assert(kMaxWorkers <= 64 * kGroupWorkers, "one word must have a bit for every group");
}

void WorkQueues::fill(std::span<const Range> worker_items) {
  worker_items_ = worker_items;
  const auto workers = static_cast<int>(worker_items.size());
  const int groups = ceil_div(workers, kGroupWorkers);
  std::uninitialized_value_construct_n(attempts_, workers);
  for (int group = 0; group < groups; ++group) {
    const int members = std::min(workers - group * kGroupWorkers, kGroupWorkers);
    std::construct_at(open_workers_ + group)->bits.store(low_bits(members), kRelaxed);
  }
  std::construct_at(open_groups_)->bits.store(low_bits(groups), kRelaxed);
}

std::optional<int64_t> WorkQueues::take_first(int worker) const {
  return take(worker, End::kFront);
}

std::optional<int64_t> WorkQueues::steal_before(int worker) const {
  // A failed attempt closes its queue, so the loop never tries a queue twice.
  while (const std::optional<int> other = open_worker_before(worker)) {
    if (const std::optional<int64_t> item = take(*other, End::kBack)) return item;
  }
  return std::nullopt;
}

std::optional<int64_t> WorkQueues::take(int worker, End end) const {
  const uint64_t earlier =
      attempts_[worker].bits.fetch_add(end == End::kFront ? 1 : bit(32), kRelaxed);
  const Range all = worker_items_[worker];
  const Range left{all.begin + static_cast<int64_t>(earlier & low_bits(32)),
                   all.end - static_cast<int64_t>(earlier >> 32)};
  if (left.size() <= 1) close_worker(worker);
  if (left.empty()) return std::nullopt;
  return end == End::kFront ? left.begin : left.end - 1;
}

std::optional<int> WorkQueues::open_worker_before(int worker) const {
  const int own_group = worker / kGroupWorkers;
  while (const uint64_t groups = open_groups_->bits.load(kRelaxed)) {
    const uint64_t neighbours =
        open_workers_[own_group].bits.load(kRelaxed) & low_bits(worker % kGroupWorkers);
    if (neighbours != 0) return own_group * kGroupWorkers + highest_bit(neighbours);
    const uint64_t earlier_groups = groups & low_bits(own_group);
    const int group = highest_bit(earlier_groups != 0 ? earlier_groups : groups);
    const uint64_t members = open_workers_[group].bits.load(kRelaxed);
    if (members != 0) return group * kGroupWorkers + highest_bit(members);
    close_group(group);  // Another task is about to, but this one must not wait for that.
  }
  return std::nullopt;
}

void WorkQueues::close_worker(int worker) const {
  const int group = worker / kGroupWorkers;
  const uint64_t own = bit(worker % kGroupWorkers);
  std::atomic<uint64_t>& members = open_workers_[group].bits;
  // Read first, because a write would take the cache line from every other core.
  if ((members.load(kRelaxed) & own) == 0) return;
  if (members.fetch_and(~own, kRelaxed) == own) close_group(group);
}

void WorkQueues::close_group(int group) const {
  open_groups_->bits.fetch_and(~bit(group), kRelaxed);
}

}  // namespace splitcore
