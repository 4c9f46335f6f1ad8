// Ascend's planners, as splitcore.compat.ascend gives them. docs/planner.md defines
// the fields.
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
  /// Row r is then query r % queries, and else query r / group.
  bool head_major = false;
};

struct AscendLengths {
  /// For all sequences, if the list is empty.
  std::optional<int64_t> len = {};
  /// Empty, one for all sequences, or one for each.
  std::vector<int64_t> lens = {};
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

/// The same batch in our terms. Ascend's planner needs no widths, so they are left unset.
Problem ascend_problem(const AscendBatch& batch);

AscendPlan ascend_plan(const AscendBatch& batch, const AscendTiles& tiles,
                       const AscendCores& cores);

/// A length cut into tiles of one size and a last that may be shorter.
struct AscendTiling {
  int64_t size = 0;
  int64_t count = 0;
  int64_t last = 0;
};

/// A length cut into bands that differ by at most one, the large ones first.
struct AscendBands {
  int64_t count = 0;
  int64_t large = 0;
  int64_t small = 0;
  int64_t large_count = 0;
};

/// Only the fields of its strategy are set.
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

/// Checks cuts by Ascend's rules, and gives every size and an axis that is not negative.
Cuts ascend_cuts(std::vector<int64_t> shape, Cuts cuts);

AscendSplitPlan ascend_split_plan(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts,
                                  int64_t cores, int64_t buffer_bytes);

}  // namespace splitcore::ascend
