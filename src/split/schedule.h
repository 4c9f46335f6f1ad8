// Plans a split. The input is seen as rows of bytes, and each piece as a range of columns.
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
  kElements,  // Too small to repay any set-up.
  kRows,      // Wide pieces, copied in the order of the input.
  kShuffle,   // A few pieces of one element each, separated in registers.
  kTiles,     // Narrow pieces, copied one after another from a tile in the cache.
  kMixed,     // Rows for some columns, tiles for the others.
};

std::string_view name_of(SplitStrategy strategy);

// Neighbouring pieces that are copied in the same way.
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
  // The outputs are too large for the cache.
  bool streaming = false;
  // Each worker takes one of the even bands of rows, and the columns between two cuts. No cut is
  // inside an element or a tiled group.
  int64_t row_bands = 0;
  std::vector<int64_t> column_cuts;

  int64_t pieces() const { return std::ssize(edges) - 1; }
  int64_t row_bytes() const { return edges.back(); }
  int64_t column_bands() const { return std::ssize(column_cuts) - 1; }
  Range columns_of(Range pieces) const { return {edges[pieces.begin], edges[pieces.end]}; }
  // The groups from the one that holds this byte of a row.
  std::span<const ColumnGroup> groups_from(int64_t column) const;
};

SplitSchedule schedule_split(const SplitProblem& problem, int64_t max_workers);

}  // namespace splitcore
