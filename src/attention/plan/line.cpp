#include "attention/plan/line.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace splitcore {
namespace {

// The largest cost of a line. A sum of a few such costs still fits in 64 bits. In nanoseconds it is
// over thirty years of work.
constexpr int64_t kMaxTotalCost = int64_t{1} << 60;

}  // namespace

Line::Line(std::vector<RowBlock> blocks) : blocks_(std::move(blocks)) {
  charges_.reserve(blocks_.size());
  starts_.reserve(blocks_.size() + 1);
  starts_.push_back(0);
}

void Line::charge_next(const Charges& charges) {
  charges_.push_back(charges);
  starts_.push_back(starts_.back() + charges.item + charges.all_units);
  if (starts_.back() > kMaxTotalCost) {
    fail("these lengths and heads need over 2^60 units of work; expected a problem that can end");
  }
}

int64_t Line::origin(Cut from) const {
  if (from.unit == 0) return starts_[from.block];
  return starts_[from.block] + cost_within_block(from) - merge_cost(from.block);
}

int64_t Line::share_cost(Cut from, Cut to) const {
  if (from == to) return 0;
  const int64_t cost = starts_[to.block] + cost_within_block(to) - origin(from);
  if (to.unit == 0) return cost;
  // The share ends inside a block, so it pays for an item there and for a merge. If it also began
  // inside that block, `origin` has already counted the merge.
  const bool merge_counted = from.block == to.block && from.unit > 0;
  return cost + charges_[to.block].item + (merge_counted ? 0 : merge_cost(to.block));
}

Cut Line::reach(Cut from, int64_t budget) const {
  // Find the last start of a block that the budget reaches, and then search among that block's
  // units.
  const auto past =
      std::upper_bound(starts_.begin() + from.block + 1, starts_.end(), origin(from) + budget);
  const Cut fits = std::max(from, Cut{past - starts_.begin() - 1, 0});
  if (fits == end()) return fits;
  const int64_t too_far =
      partition_point({fits.unit + 1, unit_count(fits.block)}, [&](int64_t unit) {
        return share_cost(from, {fits.block, unit}) <= budget;
      });
  return {fits.block, too_far - 1};
}

}  // namespace splitcore
