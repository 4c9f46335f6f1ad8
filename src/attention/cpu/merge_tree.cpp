#include "attention/cpu/merge_tree.h"

#include <algorithm>
#include <array>
#include <memory>

#include "attention/cpu/output.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

// The most results that a node joins. A node of n results reads n and writes one, so a path through
// a tree of p parts handles (n + 1) * log(p) / log(n) results. That is least for n = 4.
constexpr int64_t kNodeResults = 4;

// A node of a block's tree. It covers a range of the block's parts, and the results that it joins
// lie in every `stride`-th of them.
struct Node {
  Range parts;
  int64_t stride;

  int64_t results() const { return ceil_div(parts.size(), stride); }
};

// Merges a node's results. The root finishes the rows, and any other node stores them in its first
// part.
void merge_node(const RunContext& run, const Merge& merge, const Node& node) {
  const int rows = merge.block.total_rows();
  std::array<double, kMaxWidth> sums;
  for (int row = 0; row < rows; ++row) {
    const auto row_in = [&](int64_t part) { return merge.first_partial_row + part * rows + row; };
    MergedRow merged(run.kernels.vectors, sums.data(), run.parts.pitch);
    for (int64_t part = node.parts.begin; part < node.parts.end; part += node.stride) {
      merged.add(run.parts.at(row_in(part)));
    }
    const int64_t first = row_in(node.parts.begin);
    RowResult result = merged.result(run.parts.at(first).values);
    if (node.parts.size() == merge.parts) {
      finish_row(run, run.row_of(merge.block, row), result);
    } else {
      run.parts.put(run.row_kernels, first, result);
    }
  }
}

// The merge that an item of a split block is a part of.
const Merge& merge_of(const Schedule& schedule, const Item& item) {
  return *std::prev(std::ranges::upper_bound(schedule.merges, item.first_partial_row, {},
                                             &Merge::first_partial_row));
}

}  // namespace

MergeTree::MergeTree(Arena& arena, int64_t most_parts)
    : delivered_(arena.take<std::atomic<int>>(most_parts)) {}

void MergeTree::start(const Schedule& schedule) {
  schedule_ = &schedule;
  std::uninitialized_value_construct_n(delivered_, schedule.parts());
}

void MergeTree::deliver(const RunContext& run, const Item& item) const {
  const Merge& merge = merge_of(*schedule_, item);
  const int64_t part =
      (item.first_partial_row - merge.first_partial_row) / merge.block.total_rows();
  const int64_t most_results = schedule_->cut_rule == CutRule::kFixed ? merge.parts : kNodeResults;
  for (int64_t stride = 1; stride < merge.parts; stride *= most_results) {
    const int64_t most_parts = stride * most_results;
    const int64_t first = part - part % most_parts;
    const Node node{intersect({first, first + most_parts}, {0, merge.parts}), stride};
    if (node.results() == 1) continue;
    // The counter publishes this task's result, and makes the others' visible to the last task.
    std::atomic<int>& delivered = delivered_[merge.first_part + first + stride];
    if (delivered.fetch_add(1, std::memory_order_acq_rel) + 1 < node.results()) return;
    merge_node(run, merge, node);
  }
}

}  // namespace splitcore
