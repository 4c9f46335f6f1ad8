// The checks of `select_blocks`, and the call that has passed them.
#pragma once

#include "attention/call/attention_call.h"
#include "rows/kernel_table.h"
#include "splitcore/select_blocks.h"

namespace splitcore {

// The queries or the keys of a sequence, cut into blocks. The last block may be short.
struct TokenBlocks {
  TokenBlocks() = default;
  // A block size above the number of tokens is lowered to it, so that no product below overflows.
  TokenBlocks(int64_t tokens, int64_t block_size)
      : tokens(tokens), size(smaller(block_size, larger<int64_t>(tokens, 1))) {}

  int64_t count() const { return ceil_div(tokens, size); }
  Range tokens_of(int64_t block) const {
    return {block * size, smaller((block + 1) * size, tokens)};
  }
  // The blocks that hold any of these tokens.
  Range blocks_of(Range some) const {
    return some.empty() ? Range{} : Range{some.begin / size, ceil_div(some.end, size)};
  }

  int64_t tokens = 0;
  int64_t size = 1;
};

// The `blocks` of the caller's mask. They need not have the size of the blocks that are chosen.
struct MaskBlocks {
  RowArray flags;
  int64_t q_heads_each = 1;  // The query heads that share one index of the head axis.
  TokenBlocks rows;
  TokenBlocks columns;
};

// A checked call of `select_blocks`. It borrows all of its memory from the caller's arguments.
struct SelectCall {
  AttentionCall attention;  // Holds q, k, the mask and the scale. It has no output.
  TokenBlocks rows;
  TokenBlocks columns;
  std::optional<MaskBlocks> mask_blocks;
  double keep_mass = 1;
  int64_t top_k = 0;  // The number of columns, if the caller set no limit.
  MutableRowArray chosen;

  int64_t q_heads() const { return attention.q.data.heads; }
  int64_t kv_heads() const { return attention.own.k.data.heads; }
  int width() const { return static_cast<int>(attention.q.data.width); }
  // The floats from one staged row of q or k to the next: a whole number of any set's vectors.
  int pitch() const { return round_up(width(), kMaxLanes); }
  Dims result_shape() const { return {attention.batch, q_heads(), rows.count(), columns.count()}; }
};

// Checks the arguments of `select_blocks`. `blocks` is null if only the result's shape is wanted.
SelectCall check_select_call(const Operand& q, const Operand& k, const MutableTensorView* blocks,
                             const SelectOptions& options);

}  // namespace splitcore
