#include "plan/tile_line.h"

#include <algorithm>

#include "core/check.h"

namespace splitcore {
namespace {

// Leaves room to add a few such costs. It is over thirty years of work.
constexpr int64_t kMaxTotalCost = int64_t{1} << 60;

bool differ_only_in_head(RowBlock a, const RowBlock& b) {
  a.first_head = b.first_head;
  return a == b;
}

}  // namespace

TileLine::TileLine(const Workload& workload, const MachineModel& model)
    : workload_(workload), model_(model), blocks_(cut_row_blocks(workload, model)) {
  costs_.reserve(blocks_.size());
  starts_.reserve(blocks_.size() + 1);
  starts_.push_back(0);
  for (size_t index = 0; index < blocks_.size(); ++index) {
    const bool repeats = index > 0 && differ_only_in_head(blocks_[index - 1], blocks_[index]);
    costs_.push_back(repeats ? costs_.back() : costs_of(blocks_[index]));
    starts_.push_back(starts_.back() + costs_.back().item + costs_.back().all_tiles);
    if (starts_.back() > kMaxTotalCost) {
      fail("these lengths and heads need over 2^60 ns of work; expected a problem that can end");
    }
  }
}

TileLine::BlockCosts TileLine::costs_of(const RowBlock& block) const {
  const Coverage coverage = coverage_of(block);
  const int64_t tile_keys = model_.tiles(block.narrow).keys;
  const Range window = coverage.by_any.window;
  const bool uniform = coverage.by_any.prefix.empty() && coverage.by_all.contains(window);
  const double rows = block.total_rows();
  return {
      .tiles = coverage.by_any.tile_count(tile_keys),
      .all_tiles = static_cast<int64_t>(cost_before_key(block, coverage, window.end)),
      .item = static_cast<int64_t>(model_.item_ns + rows * model_.item_row_ns),
      .merge = static_cast<int64_t>(model_.merge_ns + rows * model_.merge_row_ns),
      .uniform_tile = uniform ? cost_before_key(block, coverage, window.begin + tile_keys) : 0,
  };
}

Coverage TileLine::coverage_of(const RowBlock& block) const {
  return workload_.sequences[block.sequence].coverage(block.queries(workload_.group));
}

double TileLine::cost_before_key(const RowBlock& block, const Coverage& coverage,
                                 int64_t key) const {
  const TileModel& tiles = model_.tiles(block.narrow);
  const Range queries = block.queries(workload_.group);
  const int64_t pairs = workload_.sequences[block.sequence].pairs_before(queries, key);
  const double keys_per_query = static_cast<double>(pairs) / static_cast<double>(queries.size());
  const auto keys = static_cast<double>(coverage.by_any.count_before(key));
  const auto full_keys = static_cast<double>(coverage.by_all.count_before(key));
  const double row_ns =
      keys_per_query * tiles.pair_ns + (keys_per_query - full_keys) * model_.masked_pair_ns;
  return block.heads * (keys * tiles.key_ns + round_up(block.rows, tiles.row_multiple) * row_ns);
}

int64_t TileLine::cost_within_block(Cut cut) const {
  if (cut.tile == 0) return 0;
  const double uniform_tile = costs_[cut.block].uniform_tile;
  if (uniform_tile > 0) return static_cast<int64_t>(uniform_tile * static_cast<double>(cut.tile));
  const RowBlock& block = blocks_[cut.block];
  const Coverage coverage = coverage_of(block);
  const int64_t key = coverage.by_any.tile(cut.tile, model_.tiles(block.narrow).keys).begin;
  return static_cast<int64_t>(cost_before_key(block, coverage, key));
}

int64_t TileLine::origin(Cut from) const {
  if (from.tile == 0) return starts_[from.block];
  return starts_[from.block] + cost_within_block(from) - merge_cost(from.block);
}

int64_t TileLine::share_cost(Cut from, Cut to) const {
  if (from == to) return 0;
  const int64_t cost = starts_[to.block] + cost_within_block(to) - origin(from);
  if (to.tile == 0) return cost;
  const bool merge_counted = from.block == to.block && from.tile > 0;
  return cost + costs_[to.block].item + (merge_counted ? 0 : merge_cost(to.block));
}

Cut TileLine::reach(Cut from, int64_t budget) const {
  const auto past = std::upper_bound(starts_.begin() + from.block + 1, starts_.end(),
                                     origin(from) + budget);
  Cut fits = std::max(from, Cut{past - starts_.begin() - 1, 0});
  if (fits == end()) return fits;
  for (int64_t too_far = tile_count(fits.block); too_far - fits.tile > 1;) {
    const Cut middle{fits.block, (fits.tile + too_far) / 2};
    if (share_cost(from, middle) <= budget) {
      fits = middle;
    } else {
      too_far = middle.tile;
    }
  }
  return fits;
}

}  // namespace splitcore
