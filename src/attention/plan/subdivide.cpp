#include "attention/plan/subdivide.h"

#include <algorithm>

namespace splitcore {
namespace {

// Both limits are chosen, not tuned. With three halvings, the last item is an eighth of its share.
constexpr int kHalvings = 3;
// An item must cost at least this many times what its cut adds.
constexpr int64_t kLeastCostOverOverhead = 64;

}  // namespace

std::vector<Cut> subdivide_share(const Line& line, Cut from, Cut to, int64_t spare_rows) {
  std::vector<Cut> cuts;
  if (spare_rows == 0 || line.units_are_items()) return cuts;
  Cut middle = from;
  for (int halving = 0; halving < kHalvings; ++halving) {
    const int64_t half = line.share_cost(middle, to) / 2;
    middle = line.reach(middle, half);
    if (middle >= to) break;
    // The item that the middle falls in.
    const Cut begin = std::max(cuts.empty() ? from : cuts.back(), Cut{middle.block, 0});
    const Cut end = std::min(to, Cut{middle.block + 1, 0});
    const int64_t least = kLeastCostOverOverhead * line.cut_cost(middle.block);
    // If the item was its whole block, it had no partial result before, and now has two.
    const bool was_whole = begin == Cut{middle.block, 0} && end == Cut{middle.block + 1, 0};
    const int64_t added_rows = (was_whole ? 2 : 1) * line.block(middle.block).total_rows();
    if (added_rows <= spare_rows && line.share_cost(begin, end) > half &&
        std::min(line.share_cost(begin, middle), line.share_cost(middle, end)) > least) {
      cuts.push_back(middle);
      spare_rows -= added_rows;
    }
  }
  return cuts;
}

}  // namespace splitcore
