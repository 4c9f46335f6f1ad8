#include "ascend/records.h"

#include <algorithm>

namespace splitcore::ascend {
namespace {

// Divides the slices of `plan.reductions` among at most `most_reducers` reducers, and fills
// `plan.reducer_ends`. A slice is up to `reduce_rows` rows of a split row block, and its weight is
// the number of parts in that block. Each reducer aims at an even share of the weight that is left,
// and stops before the first slice that would lie more than half beyond that share. All slices of
// one block weigh the same, so bisection finds where to stop.
void divide_reductions(int64_t most_reducers, AscendPlan& plan) {
  int64_t all_slices = 0;
  int64_t weight_left = 0;
  for (const auto& [head, row_block, parts, slices, last_rows] : plan.reductions) {
    all_slices += slices;
    weight_left += parts * slices;
  }
  if (all_slices == 0) return;
  const int64_t reducers = std::min(all_slices, most_reducers);
  int64_t held = 0;
  std::array<int64_t, 2> previous{};
  for (int64_t record = 0; record < std::ssize(plan.reductions); ++record) {
    const int64_t weight = plan.reductions[record][2];
    const int64_t slices = plan.reductions[record][3];
    for (int64_t next = 0; next < slices;) {
      const double share = static_cast<double>(weight_left) /
                           static_cast<double>(reducers - std::ssize(plan.reducer_ends));
      const int64_t closing = partition_point({next, slices}, [&](int64_t slice) {
        const auto before = static_cast<double>(held + (slice - next) * weight);
        return static_cast<double>(weight) <= 2 * (share - before);
      });
      held += (closing - next) * weight;
      if (closing > next) previous = {record, closing - 1};
      if (closing == slices) break;
      plan.reducer_ends.push_back(previous);
      weight_left -= held;
      held = weight;
      previous = {record, closing};
      next = closing + 1;
    }
  }
  plan.reducer_ends.push_back(previous);
}

}  // namespace

AscendPlan ascend_records(const Problem& problem, const AscendLine& line,
                          const std::vector<Cut>& cuts, const AscendCores& cores) {
  // Ascend's form of a cut: [sequence * kv_heads + head, row block within the head, key block].
  const auto cursor_at = [&](Cut cut) -> std::array<int64_t, 3> {
    if (cut == line.end()) return {std::ssize(problem.q_lens) * problem.kv_heads, 0, 0};
    const RowBlock& block = line.block(cut.block);
    return {block.sequence * problem.kv_heads + block.first_head,
            cut.block - blocks_of_head(line, cut.block).begin,
            line.key_blocks(block).begin + cut.unit};
  };
  AscendPlan plan;
  for (size_t core = 0; core + 1 < cuts.size(); ++core) {
    const Cut from = cuts[core];
    const Cut to = cuts[core + 1];
    plan.max_cost = std::max(plan.max_cost, line.share_cost(from, to));
    plan.core_ends.push_back(cursor_at(to));

    // How many earlier cores hold tiles of this core's first row block.
    int64_t part = 0;
    if (from.unit > 0) {
      part = 1 + (cuts[core - 1].block == from.block ? plan.first_part_index.back() : 0);
    }
    plan.first_part_index.push_back(part);
    // The core that finishes a split block records its merge.
    if (part > 0 && to.block > from.block) {
      const std::array<int64_t, 3> cursor = cursor_at(from);
      const int64_t rows = line.block(from.block).rows;
      const int64_t slices = ceil_div(rows, cores.reduce_rows);
      plan.reductions.push_back(
          {cursor[0], cursor[1], part + 1, slices, rows - (slices - 1) * cores.reduce_rows});
      plan.max_parts = std::max(plan.max_parts, part + 1);
    }
  }
  divide_reductions(std::ssize(plan.core_ends) * cores.reducers_per_core, plan);
  return plan;
}

}  // namespace splitcore::ascend
