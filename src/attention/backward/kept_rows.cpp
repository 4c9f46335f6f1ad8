#include "attention/backward/kept_rows.h"

#include <algorithm>

namespace splitcore {

KeptRows::KeptRows(const Workload& workload, const KeyRange& range, Range queries) {
  const BlockMask& blocks = *workload.blocks;
  const Band& band = workload.sequences[range.sequence];
  const int64_t group = workload.group;
  const int64_t q_heads_each = std::min(blocks.planned_grid().q_heads_each, group);
  Work total;
  totals_.push_back({queries.begin * group, total});
  while (!queries.empty()) {
    const int64_t edge =
        blocks.planned_grid().next_row_query(queries.begin, blocks.planned_starts(range.sequence));
    const Range own{queries.begin, std::min(edge, queries.end)};
    const KeySet visible = band.coverage(own).by_any.within(range.keys);
    const auto rows = static_cast<double>(own.size() * q_heads_each);
    for (int64_t member = 0; member < group; member += q_heads_each) {
      const int64_t head = range.kv_head * group + member;
      const int64_t keys =
          blocks.kept_for({range.sequence, {head, head + 1}, own}).count(visible).keys;
      total.pairs += rows * static_cast<double>(keys);
      total.rows += keys > 0 ? rows : 0;
    }
    totals_.push_back({own.end * group, total});
    queries.begin = own.end;
  }
}

KeptRows::Work KeptRows::before(int64_t row) const {
  const auto next = std::ranges::upper_bound(totals_, row, {}, &Total::row);
  if (next == totals_.begin()) return {};
  const Total& last = *std::prev(next);
  if (next == totals_.end()) return last.before;
  const double part =
      static_cast<double>(row - last.row) / static_cast<double>(next->row - last.row);
  return {last.before.pairs + part * (next->before.pairs - last.before.pairs),
          last.before.rows + part * (next->before.rows - last.before.rows)};
}

}  // namespace splitcore
