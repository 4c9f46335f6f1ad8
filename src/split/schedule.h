// Plans a split. The input is seen as a matrix of bytes: the axes before the split axis count its
// rows, and each piece is a range of its columns. A tile is a rectangle of that matrix that stays
// in the cache while its pieces are copied out one by one.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/integers.h"

namespace splitcore {

// A split that has passed its checks.
struct SplitProblem {
  std::vector<int64_t> shape;
  int64_t element_bytes = 0;
  int axis = 0;
  std::vector<int64_t> sizes;
};

enum class SplitStrategy : uint8_t {
  kEmpty,
  kFlat,      // One row, so each piece is one run of the input.
  kElements,  // A plain loop, for an input too small to repay any set-up.
  kRows,      // Wide pieces, copied in the order of the input.
  kShuffle,   // Two to four equal pieces of 1, 2, 4 or 8 bytes, separated in registers.
  kTiles,     // Narrow pieces, copied one after another from a tile in the cache.
  kMixed,     // kRows for some columns, and kTiles for the others.
};

std::string_view name_of(SplitStrategy strategy);

// Neighbouring pieces that are copied in the same way: from tiles if `tiled`, or else row by row.
struct ColumnGroup {
  Range pieces;
  bool tiled = false;
};

// No tiled group is wider than this.
inline constexpr int64_t kMaxTiledBytes = 2048;

struct SplitSchedule {
  SplitStrategy strategy = SplitStrategy::kEmpty;
  int row_axes = 0;  // This many leading axes count the rows.
  int64_t rows = 0;
  // Piece i has the bytes [edges[i], edges[i + 1]) of each row. Empty pieces are left out.
  std::vector<int64_t> edges;
  std::vector<ColumnGroup> groups;
  // True if the outputs are too large for the cache, so that stores should bypass it.
  bool streaming = false;
  // The workers form a grid. The rows are divided evenly into `row_bands` bands, and the columns at
  // `column_cuts`, which runs from 0 to row_bytes(). No cut is inside an element or a tiled group.
  int64_t row_bands = 0;
  std::vector<int64_t> column_cuts;

  int64_t pieces() const { return std::ssize(edges) - 1; }
  int64_t row_bytes() const { return edges.back(); }
  int64_t column_bands() const { return std::ssize(column_cuts) - 1; }
  Range columns_of(Range pieces) const { return {edges[pieces.begin], edges[pieces.end]}; }
  // Returns the group that holds `column`, and all the groups after it.
  std::span<const ColumnGroup> groups_from(int64_t column) const;
};

SplitSchedule schedule_split(const SplitProblem& problem, int64_t max_workers);

}  // namespace splitcore
