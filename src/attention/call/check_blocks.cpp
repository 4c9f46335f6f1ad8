#include "attention/call/check_blocks.h"

#include <algorithm>

#include "attention/call/mask_shape.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

int64_t blocks_over(int64_t tokens, int64_t block_tokens) {
  return ceil_div(tokens, std::min(block_tokens, kWholeAxis));
}

// The shape that a mask's blocks must broadcast to.
MaskShape in_blocks(MaskShape dense, BlockSize size) {
  dense.queries = blocks_over(dense.queries, size.queries);
  dense.keys = blocks_over(dense.keys, size.keys);
  return dense;
}

// Checks what does not depend on the call. Returns the block size, or nothing if there are no
// blocks.
std::optional<BlockSize> check_block_fields(const Mask& mask) {
  if (const auto& size = mask.block_size; size && (size->queries < 1 || size->keys < 1)) {
    fail("mask.block_size is (", size->queries, ", ", size->keys, "); expected 1 or more of each");
  }
  if (!mask.blocks) return std::nullopt;
  if (!mask.block_size) {
    fail("mask.block_size is missing; expected a positive integer or a pair with mask.blocks");
  }
  check_tensor("mask.blocks", *mask.blocks, {DType::kBool});
  if (mask.blocks->device != Device::kCpu) {
    fail("mask.blocks is on a GPU; expected the CPU, where the planner reads it");
  }
  return mask.block_size;
}

void check_block_shape(const Dims& shape, BlockSize size, const MaskShape& dense,
                       int64_t kv_heads) {
  const MaskShape wanted = in_blocks(dense, size);
  MaskShape by_kv_head = wanted;
  by_kv_head.heads = kv_heads;
  if (wanted.admits(shape) || by_kv_head.admits(shape)) return;
  fail("mask.blocks has shape ", shape, "; expected it to broadcast to ", wanted.dims(),
       kv_heads != wanted.heads ? ", or to that with the number of KV heads," : "", " for ",
       dense.queries, " queries and ", dense.keys, " keys in blocks of (", size.queries, ", ",
       size.keys, ")");
}

// The tokens that an axis of this many blocks covers, up to the most that a sequence can have.
int64_t tokens_in(int64_t blocks, int64_t block_tokens) {
  return std::min(blocks, kMaxTokens) * std::min(block_tokens, kMaxTokens);
}

int64_t longest_of(const std::vector<int64_t>& lens) {
  return lens.empty() ? 0 : std::ranges::max(lens);
}

}  // namespace

void check_blocks_fit(const Dims& shape, BlockSize size, AttentionCall& call) {
  const MaskShape dense = dense_mask_shape(call);
  check_block_shape(shape, size, dense, call.own.v.data.heads);
  if (!dense.may_be_longer) return;
  if (const int64_t rows = trailing_size(shape, 2); rows != 1) {
    call.queries.limit_gpu_lengths(tokens_in(rows, size.queries));
  }
  if (const int64_t columns = trailing_size(shape, 1); columns != 1) {
    call.keys.limit_gpu_lengths(tokens_in(columns, size.keys) - call.shared_keys);
  }
}

void check_blocks(const Mask& mask, AttentionCall& call) {
  const std::optional<BlockSize> size = check_block_fields(mask);
  if (size && mask.blocks) check_blocks_fit(mask.blocks->shape, *size, call);
}

void check_blocks(const Problem& problem) {
  const std::optional<BlockSize> size = check_block_fields(problem.mask);
  if (!size || !problem.mask.blocks) return;
  // A run's arrays may be padded beyond the planned lengths, so the blocks may reach further too.
  const MaskShape dense{std::ssize(problem.q_lens), problem.q_heads, longest_of(problem.q_lens),
                        problem.shared_prefix_len + longest_of(problem.kv_lens),
                        /*may_be_longer=*/true};
  check_block_shape(problem.mask.blocks->shape, *size, dense, problem.kv_heads);
}

void check_partial_blocks(const PartialBlocks& partial, CallMemory& memory, AttentionCall& call) {
  const std::optional<BlockSize>& size = call.mask->block_size;
  if (!size || !call.mask->blocks || call.device != Device::kCpu) {
    fail("partial_index is given; expected it only with mask.blocks, on the CPU");
  }
  const int64_t count = trailing_size(partial.masks.shape, 3);
  check_input("partial_masks", partial.masks, {DType::kBool}, {count, size->queries, size->keys},
              memory);
  const MaskShape wanted = in_blocks(dense_mask_shape(call), *size);
  const Dims& shape = partial.index.shape;
  check_input("partial_index", partial.index, {DType::kInt32},
              {trailing_size(shape, 4) == 1 ? 1 : wanted.batch,
               trailing_size(shape, 3) == 1 ? 1 : wanted.heads, wanted.queries, wanted.keys},
              memory);

  const PartialRowArrays& rows = call.partial_blocks.emplace(
      PartialRowArrays{as_rows(partial.index, AxisOrder::trailing(4)),
                       as_rows(partial.masks, AxisOrder::trailing(3)), *size});
  for (int64_t row = 0; row < rows.index.row_count(); ++row) {
    const RowIndex at = rows.index.row_index(row);
    for (int64_t column = 0; column < rows.index.width; ++column) {
      const int32_t entry = rows.entry(at, column);
      if (entry < -1 || entry >= count) check_between("partial_index", entry, -1, count - 1);
    }
  }
}

}  // namespace splitcore
