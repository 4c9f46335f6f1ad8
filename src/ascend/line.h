#pragma once

#include <cstdint>

#include "ascend/planners.h"
#include "attention/plan/line.h"

namespace splitcore::ascend {

inline constexpr int64_t kMaxAscendBlocks = int64_t{1} << 22;

// The blocks of any line that have the same sequence and KV heads as this one.
Range blocks_of_head(const Line& line, int64_t block);

// Ascend's tiles and their costs, which have no unit. Its tiles lie on a fixed grid of rows and
// keys, and neither items nor merges are charged for.
//
// A block counts its rows in the order of `tiles`. Ascend's cursor can rest on a KV head that has
// no rows, so such a head has one block of none.
class AscendLine final : public Line {
 public:
  AscendLine(const Problem& problem, const AscendTiles& tiles);

  int64_t cost_within_block(Cut cut) const override;

  // The block's tiles, as places on the grid of keys.
  Range key_blocks(const RowBlock& block) const;
  Range keys_of(const RowBlock& block, Range tiles) const;

 private:
  int64_t keys_in(int64_t sequence) const;

  const Problem& problem_;
  AscendTiles tiles_;
  // Ascend takes each edge of the window over a whole block by itself, so a window that is empty
  // for every query can still leave tiles.
  Mask left_edge_;
  Mask right_edge_;
};

}  // namespace splitcore::ascend
