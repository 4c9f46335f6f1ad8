// Ascend's planners for attention and for a split, which splitcore.compat.ascend exposes.
// docs/planner.md defines the fields of their inputs and results.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "splitcore/plan.h"
#include "splitcore/split.h"

namespace splitcore::ascend {

struct AscendTiles {
  int64_t rows = 0;
  int64_t keys = 0;
  /// The order of a KV head's rows. Row r belongs to query r % queries if this is true, and to
  /// query r / group if it is false.
  bool head_major = false;
};

struct AscendLengths {
  /// The length of every sequence. It is used only if `lens` is empty.
  std::optional<int64_t> len = {};
  /// No lengths, one length for all sequences, or one for each.
  std::vector<int64_t> lens = {};
  /// True if `lens` holds running totals, with no leading 0.
  bool cumulative = false;
};

struct AscendBatch {
  int64_t batch = 0;
  int64_t kv_heads = 0;
  int64_t group_size = 0;
  AscendLengths queries;
  AscendLengths keys;
  int64_t prefix_len = 0;
  bool has_mask = false;
  int64_t sparse_mode = 0;
  int64_t pre_tokens = 0;
  int64_t next_tokens = 0;
};

struct AscendCores {
  int64_t cores = 0;
  int64_t reducers_per_core = 0;
  int64_t reduce_rows = 0;
};

struct AscendPlan {
  int64_t max_cost = 0;
  std::vector<std::array<int64_t, 3>> core_ends;
  std::vector<int64_t> first_part_index;
  std::vector<std::array<int64_t, 5>> reductions;
  int64_t max_parts = 0;
  std::vector<std::array<int64_t, 2>> reducer_ends;
};

/// Checks the batch and converts it to a `Problem`. Ascend's planner needs no widths, so they are
/// left unset.
Problem ascend_problem(const AscendBatch& batch);

/// Divides the batch's tiles among the cores, and its merges among the reducers (merge workers).
AscendPlan ascend_plan(const AscendBatch& batch, const AscendTiles& tiles,
                       const AscendCores& cores);

/// A length cut into `count` tiles of `size`. The last tile has length `last`, which may be less.
struct AscendTiling {
  int64_t size = 0;
  int64_t count = 0;
  int64_t last = 0;
};

/// A length cut into `count` bands whose sizes differ by at most one. The first `large_count` bands
/// have size `large`, and the rest have size `small`.
struct AscendBands {
  int64_t count = 0;
  int64_t large = 0;
  int64_t small = 0;
  int64_t large_count = 0;
};

/// Ascend's plan of a split. Only the optional fields that `strategy` uses are set.
struct AscendSplitPlan {
  std::string_view strategy;
  int64_t used_cores = 0;
  std::optional<std::vector<int64_t>> column_ends = {};
  std::optional<AscendTiling> row_tiles = {};
  std::optional<AscendTiling> piece_tiles = {};
  std::optional<AscendTiling> column_tiles = {};
  std::optional<int64_t> tiles_per_core = {};
  std::optional<int64_t> extra_tiles = {};
  std::optional<int64_t> piece = {};
  std::optional<AscendBands> element_bands = {};
  std::optional<AscendBands> row_bands = {};
  std::optional<AscendBands> column_bands = {};
  std::optional<std::vector<int64_t>> first_piece = {};
  std::optional<std::vector<int64_t>> last_piece = {};
};

/// Checks `cuts` by Ascend's rules. The result lists every piece's size, and has an axis that is
/// not negative.
Cuts ascend_cuts(std::vector<int64_t> shape, Cuts cuts);

/// Checks a split by Ascend's rules and plans it. `buffer_bytes` is the size of one core's buffer.
AscendSplitPlan ascend_split_plan(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts,
                                  int64_t cores, int64_t buffer_bytes);

}  // namespace splitcore::ascend
