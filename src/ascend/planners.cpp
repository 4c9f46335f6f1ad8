#include "ascend/planners.h"

#include <algorithm>
#include <string>
#include <utility>

#include "ascend/partition.h"
#include "ascend/records.h"
#include "ascend/split_plan.h"
#include "core/check.h"
#include "core/check_lengths.h"
#include "core/stated_limits.h"
#include "split/checks.h"

namespace splitcore::ascend {
namespace {

constexpr int64_t kMaxReducersPerCore = 64;
constexpr int64_t kMaxBufferBytes = int64_t{1} << 40;

// Checks `given`, and returns one plain length for each sequence, of at most `capacity`. Error
// messages call the single length `name`, such as "q_len", and add an "s" for the list.
std::vector<int64_t> lengths_of(const AscendLengths& given, const std::string& name, int64_t batch,
                                int64_t capacity) {
  const std::string list = name + "s";
  std::vector<int64_t> lens = given.lens;
  // When the list overrides the single length, callers often set that length to the list's total,
  // so it then has no upper limit.
  if (given.len && (lens.empty() || *given.len < 0)) {
    check_between(name.c_str(), *given.len, 0, capacity);
  }
  if (lens.empty()) {
    if (!given.len) fail(name, " and ", list, " are both missing; expected one of them");
    lens.assign(batch, *given.len);
  } else if (lens.size() == 1) {
    check_lengths(list, lens, 1, capacity);
    lens.assign(batch, given.lens.front());
  } else if (given.cumulative) {
    check_lengths(list, lens, batch, capacity * batch);
    for (size_t index = 1; index < lens.size(); ++index) {
      lens[index] -= given.lens[index - 1];
      if (lens[index] < 0 || lens[index] > capacity) {
        fail(list, "[", index, "] is ", given.lens[index], " after ", given.lens[index - 1],
             "; expected running totals that rise by 0 to ", capacity);
      }
    }
  }
  check_lengths(list, lens, batch, capacity);
  return lens;
}

// Converts a sparse mode and its window to a mask. Mode 9, a tree, is planned as causal.
Mask mask_of(const AscendBatch& batch) {
  const int64_t mode = batch.sparse_mode;
  if (mode != 9 && (mode < 0 || mode > 4)) fail("sparse_mode is ", mode, "; expected 0 to 4, or 9");
  Mask mask;
  if (!batch.has_mask || mode == 1) return mask;
  const bool window = mode == 0 || mode == 4;
  const auto edge = [](int64_t tokens) { return tokens < kMaxTokens ? tokens : Mask::kUnbounded; };
  mask.left = window ? edge(batch.pre_tokens) : Mask::kUnbounded;
  mask.right = window ? edge(batch.next_tokens) : 0;
  mask.align = mode <= 2 ? Align::kTopLeft : Align::kBottomRight;
  return mask;
}

// Checks a split by Ascend's rules, which are looser than ours: a scalar has shape [1], a single
// piece ignores the axis, and any negative size stands for the remainder.
SplitProblem check_ascend_split(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts) {
  if (shape.empty()) shape = {1};
  if (cuts.pieces == 1) cuts.axis = 0;
  for (int64_t& size : cuts.sizes) size = std::max<int64_t>(size, -1);
  return check_split_problem(std::move(shape), element_bytes, std::move(cuts));
}

}  // namespace

Problem ascend_problem(const AscendBatch& batch) {
  check_between("batch", batch.batch, 0, kMaxAscendBlocks);
  check_between("kv_heads", batch.kv_heads, 1, kMaxHeads);
  check_between("group_size", batch.group_size, 1, kMaxHeads / batch.kv_heads);
  check_between("prefix_len", batch.prefix_len, 0, kMaxTokens);
  return {.q_lens = lengths_of(batch.queries, "q_len", batch.batch, kMaxTokens),
          .kv_lens = lengths_of(batch.keys, "kv_len", batch.batch, kMaxTokens - batch.prefix_len),
          .q_heads = batch.kv_heads * batch.group_size,
          .kv_heads = batch.kv_heads,
          .mask = mask_of(batch),
          .shared_prefix_len = batch.prefix_len};
}

AscendPlan ascend_plan(const AscendBatch& batch, const AscendTiles& tiles,
                       const AscendCores& cores) {
  check_between("cores", cores.cores, 1, kMaxWorkers);
  check_between("reducers_per_core", cores.reducers_per_core, 1, kMaxReducersPerCore);
  check_between("reduce_rows", cores.reduce_rows, 1, kMaxTokens);
  const Problem problem = ascend_problem(batch);
  const AscendLine line(problem, tiles);
  return ascend_records(problem, line, ascend_partition(line, static_cast<int>(cores.cores)),
                        cores);
}

Cuts ascend_cuts(std::vector<int64_t> shape, Cuts cuts) {
  SplitProblem problem = check_ascend_split(std::move(shape), 1, std::move(cuts));
  return {.sizes = std::move(problem.sizes), .axis = problem.axis};
}

AscendSplitPlan ascend_split_plan(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts,
                                  int64_t cores, int64_t buffer_bytes) {
  if (element_bytes != 1 && element_bytes != 2 && element_bytes != 4 && element_bytes != 8) {
    fail("element_bytes is ", element_bytes, "; expected 1, 2, 4 or 8");
  }
  check_between("cores", cores, 1, kMaxWorkers);
  check_between("buffer_bytes", buffer_bytes, 1, kMaxBufferBytes);
  const bool by_count = cuts.pieces.has_value();
  return plan_ascend_split(check_ascend_split(std::move(shape), element_bytes, std::move(cuts)),
                           by_count, cores, buffer_bytes);
}

}  // namespace splitcore::ascend
