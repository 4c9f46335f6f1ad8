#pragma once

#include <cstdint>

#include "ascend/planners.h"
#include "attention/plan/line.h"

namespace splitcore::ascend {

inline constexpr int64_t kMaxAscendBlocks = int64_t{1} << 22;

// Returns the range of row blocks that have the same sequence and KV heads as `block`. The line
// need not be an AscendLine.
Range blocks_of_head(const Line& line, int64_t block);

// A problem's tiles, with the costs that Ascend's planner gives them. The tiles lie on a fixed grid
// of rows and keys. Their costs are plain numbers, not times, and items and merges are free.
//
// Rows are numbered in the order that `tiles.head_major` selects. A KV head without rows still has
// one empty row block, because Ascend's planner can end a core's share there.
class AscendLine final : public Line {
 public:
  AscendLine(const Problem& problem, const AscendTiles& tiles);

  int64_t cost_within_block(Cut cut) const override;

  // The key blocks in which `block` has tiles. Key block i starts at key i * tiles.keys.
  Range key_blocks(const RowBlock& block) const;
  // The keys in a run of the block's tiles, where tile 0 is the block's first.
  Range keys_of(const RowBlock& block, Range tiles) const;

 private:
  int64_t keys_in(int64_t sequence) const;

  const Problem& problem_;
  AscendTiles tiles_;
  // The mask's window as two masks with one edge each. Ascend applies the left edge to a block's
  // first query and the right edge to its last, so a block can have tiles even if the window is
  // empty for each of its queries.
  Mask left_edge_;
  Mask right_edge_;
};

}  // namespace splitcore::ascend
