#pragma once

#include "attention/cpu/block_panels.h"
#include "attention/cpu/operand_strip.h"
#include "attention/cpu/prefetch_list.h"
#include "attention/kernels/decode_table.h"

namespace splitcore {

// The decode products for a cache whose MX blocks lie along the tokens. The keys of such a block
// have one scale for each column. So the kernels take the bare codes, one block at a time, and the
// scales multiply the queries before `score`, and the block's sums after `accumulate`.
class TokenBlockProducts {
 public:
  TokenBlockProducts(Arena& arena, const Tiling& tiling);

  // Sets `scores` to the panel's products with these keys of `strip`.
  void score(const RunContext& run, const DecodeProducts& products, BlockPanels& panels,
             Panel& panel, OperandStrip& strip, Range keys, PrefetchList& prefetch, float* scores);

  // Rescales the panel's accumulator, and adds `weights` times these keys' values to it.
  // `cleans_values` is true in a repair pass.
  void accumulate(const DecodeProducts& products, const Panel& panel, float* weights,
                  OperandStrip& strip, Range keys, bool cleans_values, PrefetchList& prefetch);

 private:
  int padded_width_;  // Of V.
  float* scaled_queries_;
  float* sums_;  // Of one block, in the accumulator's layout.
};

}  // namespace splitcore
