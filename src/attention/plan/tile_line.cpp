#include "attention/plan/tile_line.h"

#include <algorithm>
#include <utility>

#include "attention/plan/kept_costs.h"
#include "core/check.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

// A batch-invariant block's first fixed part has at least kMinFixedPartKeys keys, and at least
// kFixedPartKeysPerRow for each row. That keeps a part's partial result small beside the K and V
// that the part reads.
constexpr int64_t kMinFixedPartKeys = 1024;
constexpr int64_t kFixedPartKeysPerRow = 64;

bool differ_only_in_head(RowBlock a, const RowBlock& b) {
  a.first_head = b.first_head;
  return a == b;
}

}  // namespace

TileLine::TileLine(const Workload& workload, const MachineModel& model)
    : Line(cut_row_blocks(workload, model)), workload_(workload), model_(model) {
  costs_.reserve(end().block);
  BlockCosts costs{};
  int64_t items = 0;
  const bool heads_differ = workload.blocks != nullptr && workload.blocks->varies_by_head();
  for (int64_t index = 0; index < end().block; ++index) {
    if (index == 0 || heads_differ || !differ_only_in_head(block(index - 1), block(index))) {
      costs = costs_of(block(index));
    }
    costs_.push_back(costs);
    charge_next(costs);
    items += units_are_items() ? costs.units : 0;
    if (items > kMaxRowBlocks) {
      fail("with batch_invariant these lengths make more than ", kMaxRowBlocks,
           " parts; expected at most that many in one call");
    }
  }
}

int64_t TileLine::first_unit_tiles(const RowBlock& block, int64_t tiles) const {
  if (!units_are_items()) return 1;
  // A sequence of several row blocks already has enough pieces of work for the workers, so each of
  // its blocks is a single part.
  const int64_t rows = workload_.sequences[block.sequence].queries() * workload_.group;
  if (rows > block.rows) return std::max<int64_t>(tiles, 1);
  return ceil_div(std::max(kMinFixedPartKeys, kFixedPartKeysPerRow * rows),
                  model_.tiles(block.is_decode).keys);
}

int64_t TileLine::tiles_before(const UnitCosts& costs, int64_t unit) const {
  return units_are_items() ? FixedParts{costs.first_unit_tiles}.tiles_before(unit) : unit;
}

TileLine::BlockCosts TileLine::costs_of(const RowBlock& block) const {
  const Coverage coverage = coverage_of(block);
  const int64_t tile_keys = model_.tiles(block.is_decode).keys;
  const double rows = block.total_rows();
  BlockCosts costs{};
  costs.tiles = coverage.by_any.tile_count(tile_keys);
  costs.keys = coverage.by_any.size();
  costs.first_unit_tiles = first_unit_tiles(block, costs.tiles);
  costs.units = units_are_items() ? 0 : costs.tiles;
  while (tiles_before(costs, costs.units) < costs.tiles) ++costs.units;
  costs.item = static_cast<int64_t>(model_.item_ns + rows * model_.item_row_ns);
  costs.merge = static_cast<int64_t>(model_.merge_ns + rows * model_.merge_row_ns);
  // Every fixed part is started and merged by itself, whether or not a cut falls next to it. So the
  // item and merge costs are charged to each unit, and a cut adds nothing.
  if (units_are_items() && costs.units > 1) {
    costs.unit_overhead = std::exchange(costs.item, 0) + std::exchange(costs.merge, 0);
  }
  const Range window = coverage.by_any.window;
  costs.all_units = static_cast<int64_t>(cost_before_key(block, coverage, window.end)) +
                    costs.units * costs.unit_overhead;
  if (workload_.blocks == nullptr && coverage.by_any.prefix.empty() &&
      coverage.by_all.contains(window)) {
    costs.uniform_tile = cost_before_key(block, coverage, window.begin + tile_keys);
  }
  return costs;
}

std::optional<FixedParts> TileLine::own_parts(int64_t block) const {
  if (!units_are_items() || !model_.merges_own_parts || unit_count(block) < 2) return std::nullopt;
  return FixedParts{costs_[block].first_unit_tiles};
}

Range TileLine::tiles_of(int64_t block, Range units) const {
  const UnitCosts& costs = costs_[block];
  return {tiles_before(costs, units.begin), std::min(tiles_before(costs, units.end), costs.tiles)};
}

PlannedBlock TileLine::size_of(int64_t block) const {
  return {static_cast<int32_t>(costs_[block].tiles), static_cast<int32_t>(costs_[block].keys)};
}

Coverage TileLine::coverage_of(const RowBlock& block) const {
  return workload_.sequences[block.sequence].coverage(block.queries(workload_.group));
}

double TileLine::cost_before_key(const RowBlock& block, const Coverage& coverage,
                                 int64_t key) const {
  if (workload_.blocks != nullptr) return kept_cost_before_key(workload_, model_, block, key);
  const TileModel& tiles = model_.tiles(block.is_decode);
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
  if (cut.unit == 0) return 0;
  const UnitCosts& costs = costs_[cut.block];
  const int64_t tiles = tiles_before(costs, cut.unit);
  double tiles_cost = costs.uniform_tile * static_cast<double>(tiles);
  if (tiles_cost == 0) {
    const RowBlock& block = Line::block(cut.block);
    const Coverage coverage = coverage_of(block);
    const Range next = coverage.by_any.tile(tiles, model_.tiles(block.is_decode).keys);
    tiles_cost = cost_before_key(block, coverage, next.begin);
  }
  return static_cast<int64_t>(tiles_cost) + cut.unit * costs.unit_overhead;
}

}  // namespace splitcore
