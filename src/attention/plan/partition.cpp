#include "attention/plan/partition.h"

#include <algorithm>

namespace splitcore {
namespace {

// Gives each worker in turn as much of the line as fits in `budget`, and returns whether that
// covers the line. If so, `cuts` holds the cuts, from the line's start to its end.
//
// This greedy method works because a share that starts later reaches at least as far, with one
// exception. A share that starts a little way into a block pays for a merge, which may cost more
// than the units that it skips. In that case the block's start is tried too, which makes the answer
// exact.
bool fill_shares(const Line& line, int workers, int64_t budget, std::vector<Cut>& cuts) {
  cuts.assign(1, Cut{});
  while (cuts.back() != line.end()) {
    if (std::ssize(cuts) > workers) return false;
    const Cut from = cuts.back();
    Cut to = line.reach(from, budget);
    if (from.unit > 0 && line.cost_within_block(from) < line.merge_cost(from.block)) {
      const Cut block_start{from.block, 0};
      if (const Cut further = line.reach(block_start, budget); further > to) {
        while (!cuts.empty() && cuts.back() >= block_start) cuts.pop_back();
        cuts.push_back(block_start);
        to = further;
      }
    }
    if (to == from) return false;
    cuts.push_back(to);
  }
  return true;
}

int64_t largest_share(const Line& line, const std::vector<Cut>& cuts) {
  int64_t largest = 0;
  for (size_t end = 1; end < cuts.size(); ++end) {
    largest = std::max(largest, line.share_cost(cuts[end - 1], cuts[end]));
  }
  return largest;
}

}  // namespace

std::vector<Cut> partition(const Line& line, int workers) {
  std::vector<Cut> best;
  // Search for the smallest budget that covers the line. It cannot be below the mean cost of a
  // share. So go up from the mean in growing strides until a budget is enough, and then bisect.
  int64_t too_small = ceil_div(line.total_cost(), workers) - 1;
  int64_t stride = 1;
  while (!fill_shares(line, workers, too_small + stride, best)) {
    too_small += stride;
    stride = std::max(stride * 2, too_small / 64);
  }
  std::vector<Cut> trial;
  for (int64_t enough = largest_share(line, best); enough - too_small > 1;) {
    const int64_t budget = too_small + (enough - too_small) / 2;
    if (fill_shares(line, workers, budget, trial)) {
      best.swap(trial);
      enough = largest_share(line, best);
    } else {
      too_small = budget;
    }
  }
  return best;
}

}  // namespace splitcore
