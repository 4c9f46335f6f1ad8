// Divides the backward pass between workers.
//
// A key's gradient sums over rows, and a row's gradient sums over keys. To give the same bits every
// time, neither sum may depend on which thread comes first. So the work runs in rounds, and round r
// takes the r-th range of each sequence's keys:
//
// - Within a round, the rows that see those keys form a line, which `partition` cuts into shares.
//   Each row is in one share, so its gradient grows by one term in each round.
// - A worker sums the gradients of the range's keys over its own rows. If a KV head's rows are cut
//   between workers, their sums go to slots of the workspace, and are added up in row order.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "attention/plan/machine_model.h"
#include "attention/plan/row_blocks.h"

namespace splitcore {

// A range of one KV head's keys.
struct KeyRange {
  int32_t sequence = 0;
  int32_t kv_head = 0;
  Range keys;
};

struct BackwardItem {
  static constexpr int kNoSlot = -1;

  KeyRange range;
  Range rows;  // As `RowBlock` counts them. The band shows each of them some of the keys.
  // The slot for the keys' sums. With kNoSlot, the item has all rows that see the keys, and writes
  // the keys' gradients itself.
  int slot = kNoSlot;
};

// Keys whose rows are cut between items.
struct SlotMerge {
  KeyRange range;
  Range slots;
};

struct Round {
  std::vector<BackwardItem> items;
  std::vector<Range> worker_items;    // For each worker, its range of `items`.
  std::vector<int64_t> worker_costs;  // For each worker, the modelled cost of its items.
  std::vector<SlotMerge> merges;

  double cost() const { return std::accumulate(worker_costs.begin(), worker_costs.end(), 0.0); }
  int64_t slots() const { return merges.empty() ? 0 : merges.back().slots.end; }
};

// A sequence's keys are cut into about equal ranges of whole strips.
struct KeyRangeSizes {
  int strip_keys;
  int most_keys;  // A multiple of `strip_keys`.

  // Range `index` of a sequence of this many keys, which is empty after the last.
  Range range(int64_t keys, int64_t index) const {
    if (keys == 0) return {};
    const int64_t size = round_up(ceil_div(keys, ceil_div(keys, most_keys)), strip_keys);
    return intersect({index * size, (index + 1) * size}, {0, keys});
  }
};

// `model` is that of the forward pass. In a batch-invariant workload, no KV head's rows are cut.
// Throws if there would be more than kMaxRowBlocks key ranges.
std::vector<Round> plan_backward(const Workload& workload, const MachineModel& model,
                                 KeyRangeSizes sizes);

}  // namespace splitcore
