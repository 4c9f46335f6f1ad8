#include "attention/backward/backward_plan.h"

#include <algorithm>
#include <numeric>

#include "attention/backward/kept_rows.h"
#include "attention/plan/partition.h"
#include "attention/plan/schedule.h"
#include "core/check.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

// The backward pass has five matrix products where the forward pass has two.
constexpr double kBackwardWork = 2.5;
// Packing a key and writing its gradients, and adding its sums in one slot, as multiples of the
// time that the forward pass takes to stage it. These are estimates from the bytes that they move.
constexpr double kItemKeyWork = 5;
constexpr double kMergeKeyWork = 2;

// The line of one round. A block is a key range with all the rows that see it, and a unit is one
// vector of those rows.
class RoundLine final : public Line {
 public:
  RoundLine(const Workload& workload, const MachineModel& model, std::span<const KeyRange> ranges)
      : Line(std::vector<RowBlock>(ranges.size())),
        workload_(workload),
        model_(model),
        ranges_(ranges) {
    Charges charges;
    for (int64_t block = 0; block < std::ssize(ranges); ++block) {
      const KeyRange& range = ranges[block];
      if (workload.blocks != nullptr) kept_.emplace_back(workload, range, queries_seeing(range));
      if (range.kv_head == 0 || workload.blocks != nullptr) charges = charges_of(block);
      charge_next(charges);
    }
  }

  // The rows in these units of a block.
  Range rows_of(int64_t block, Range units) const {
    const Range all = rows_seeing(ranges_[block]);
    const int64_t size = unit_rows(all);
    return intersect(all, {all.begin + units.begin * size, all.begin + units.end * size});
  }

  int64_t cost_within_block(Cut cut) const override {
    return cut.unit == 0 ? 0 : cost_of(cut.block, rows_of(cut.block, {0, cut.unit}));
  }

 private:
  Range queries_seeing(const KeyRange& range) const {
    return workload_.sequences[range.sequence].queries_seeing(range.keys);
  }

  Range rows_seeing(const KeyRange& range) const {
    const Range queries = queries_seeing(range);
    if (queries.empty()) return {};
    return {queries.begin * workload_.group, queries.end * workload_.group};
  }

  int64_t unit_rows(Range all_rows) const {
    return workload_.batch_invariant ? std::max<int64_t>(all_rows.size(), 1)
                                     : model_.prefill.row_multiple;
  }

  // `rows` must begin with the block's first row.
  KeptRows::Work work_of(int64_t block, Range rows) const {
    if (workload_.blocks != nullptr) return kept_[block].before(rows.end);
    const KeyRange& range = ranges_[block];
    const Band band = workload_.sequences[range.sequence].from_key(range.keys.begin);
    const auto pairs_of = [&](Range queries, int64_t rows_each) {
      return static_cast<double>(band.pairs_before(queries, range.keys.end) * rows_each);
    };
    const int64_t group = workload_.group;
    const Range whole{rows.begin / group, rows.end / group};
    const double pairs =
        pairs_of(whole, 1) * group + pairs_of({whole.end, whole.end + 1}, rows.end % group);
    return {pairs, static_cast<double>(rows.size())};
  }

  int64_t cost_of(int64_t block, Range rows) const {
    const KeptRows::Work work = work_of(block, rows);
    const double ns =
        kBackwardWork * (work.pairs * model_.prefill.pair_ns + work.rows * model_.item_row_ns);
    return static_cast<int64_t>(std::min(ns, 0x1p61));  // `Line` refuses a cost as large as that.
  }

  Charges charges_of(int64_t block) const {
    const KeyRange& range = ranges_[block];
    const Range rows = rows_seeing(range);
    const double keys_ns = range.keys.size() * model_.prefill.key_ns;
    return {.units = ceil_div(rows.size(), unit_rows(rows)),
            .all_units = cost_of(block, rows),
            .item = static_cast<int64_t>(model_.item_ns + kItemKeyWork * keys_ns),
            .merge = static_cast<int64_t>(model_.merge_ns + kMergeKeyWork * keys_ns)};
  }

  const Workload& workload_;
  const MachineModel& model_;
  std::span<const KeyRange> ranges_;
  std::vector<KeptRows> kept_;  // One for each of `ranges_`, if there is a block mask.
};

Round plan_round(const Workload& workload, const MachineModel& model,
                 std::span<const KeyRange> ranges) {
  const RoundLine line(workload, model, ranges);
  const std::vector<Cut> cuts =
      partition(line, workers_worth_waking(static_cast<double>(line.total_cost()), model));
  Round round;
  for (size_t share = 1; share < cuts.size(); ++share) {
    const Cut to = cuts[share];
    const int64_t first_item = std::ssize(round.items);
    line.for_each_block(cuts[share - 1], to, [&](int64_t block, Range units) {
      round.items.push_back({ranges[block], line.rows_of(block, units)});
      if (units == Range{0, line.unit_count(block)}) return;
      if (units.begin == 0) round.merges.push_back({ranges[block], {round.slots(), round.slots()}});
      round.items.back().slot = static_cast<int>(round.merges.back().slots.end++);
    });
    round.worker_items.push_back({first_item, std::ssize(round.items)});
    round.worker_costs.push_back(line.share_cost(cuts[share - 1], to));
  }
  return round;
}

}  // namespace

std::vector<Round> plan_backward(const Workload& workload, const MachineModel& model,
                                 KeyRangeSizes sizes) {
  const auto keys_of = [&](int32_t sequence) { return workload.sequences[sequence].keys().size(); };
  std::vector<int32_t> unfinished(workload.sequences.size());
  std::iota(unfinished.begin(), unfinished.end(), 0);
  int64_t count = 0;
  for (const int32_t sequence : unfinished) {
    count += ceil_div(keys_of(sequence), sizes.most_keys) * workload.kv_heads;
    if (count > kMaxRowBlocks) {
      fail("the keys and heads fill more than ", kMaxRowBlocks,
           " key ranges; expected at most that many in one backward pass");
    }
  }

  std::vector<Round> rounds;
  while (true) {
    const auto keys_in_round = [&](int32_t sequence) {
      return sizes.range(keys_of(sequence), std::ssize(rounds));
    };
    std::erase_if(unfinished, [&](int32_t sequence) { return keys_in_round(sequence).empty(); });
    if (unfinished.empty()) return rounds;
    std::vector<KeyRange> ranges;
    for (const int32_t sequence : unfinished) {
      for (int32_t head = 0; head < workload.kv_heads; ++head) {
        ranges.push_back({sequence, head, keys_in_round(sequence)});
      }
    }
    rounds.push_back(plan_round(workload, model, ranges));
  }
}

}  // namespace splitcore
