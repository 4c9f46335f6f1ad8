#include "attention/plan/block_mask.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "attention/call/check_blocks.h"
#include "attention/call/check_sequences.h"

namespace splitcore {
namespace {

constexpr int kWordBits = KeptKeys::kWordBits;

// Returns eight bits, of which bit i is set if byte i is not 0.
uint64_t pack_eight_booleans(const std::byte* booleans) {
  static_assert(std::endian::native == std::endian::little);
  constexpr uint64_t kLowBits = 0x7F7F7F7F7F7F7F7F;
  uint64_t bytes = 0;
  std::memcpy(&bytes, booleans, sizeof bytes);
  const uint64_t top_bits = (((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits;
  // The multiplication moves the top bit of each byte to its own place in the top byte.
  return top_bits * 0x0002040810204081 >> 56;
}

// Sets a bit of `words` for each true element of one row of `blocks`.
void pack_booleans(const RowArray& blocks, const std::byte* row, uint64_t* words) {
  int64_t column = 0;
  for (; blocks.has_dense_rows() && column + 8 <= blocks.width; column += 8) {
    words[column / kWordBits] |= pack_eight_booleans(row + column) << column % kWordBits;
  }
  for (; column < blocks.width; ++column) {
    const uint64_t bit = row[column * blocks.element_stride_bytes] != std::byte{0} ? 1 : 0;
    words[column / kWordBits] |= bit << column % kWordBits;
  }
}

// The same array, with only one index of each outer axis that repeats with a stride of 0.
RowArray without_repeats(RowArray blocks) {
  if (blocks.batch_stride_bytes == 0) blocks.batch = std::min<int64_t>(blocks.batch, 1);
  if (blocks.head_stride_bytes == 0) blocks.heads = std::min<int64_t>(blocks.heads, 1);
  if (blocks.token_stride_bytes == 0) blocks.tokens = std::min<int64_t>(blocks.tokens, 1);
  return blocks;
}

}  // namespace

BlockMask::BlockMask(const Mask& mask, int64_t q_heads, DenseMaskIndex index, Reach reach)
    : shape_(mask.blocks.value().shape), size_(mask.block_size.value()) {
  const RowArray given = as_rows(mask.blocks.value(), AxisOrder::trailing(shape_.rank()));
  const BlockSize size{given.tokens == 1 ? kWholeAxis : std::min(size_.queries, kWholeAxis),
                       given.width == 1 ? kWholeAxis : std::min(size_.keys, kWholeAxis)};
  RowArray distinct = without_repeats(given);
  distinct.tokens = std::min(distinct.tokens, ceil_div(reach.queries, size.queries));
  distinct.width = std::min(distinct.width, ceil_div(reach.keys, size.keys));
  head_axis_size_ = given.heads;
  const int64_t row_words = ceil_div(distinct.width, kWordBits);
  // There is at least one word, because a grid without words stands for no block mask.
  words_.resize(std::max<int64_t>(distinct.row_count() * row_words, 1));
  for (int64_t row = 0; row_words > 0 && row < distinct.row_count(); ++row) {
    pack_booleans(distinct, distinct.row(distinct.row_index(row)), &words_[row * row_words]);
  }

  int64_t kept = 0;
  for (const uint64_t word : words_) kept += std::popcount(word);
  density_ = static_cast<double>(kept) /
             static_cast<double>(std::max<int64_t>(distinct.row_count() * distinct.width, 1));

  const int64_t head_words = distinct.tokens * row_words;
  grid_ = {.words = words_.data(),
           .sequence_stride_words = distinct.batch > 1 ? distinct.heads * head_words : 0,
           .head_stride_words = distinct.heads > 1 ? head_words : 0,
           .row_stride_words = distinct.tokens > 1 ? row_words : 0,
           .q_heads_each = q_heads / given.heads,
           .size = size,
           .index = index};
}

BlockMask::Reach BlockMask::reach_of(const AttentionCall& call) {
  if (call.dense_mask_index().by_slot) return {kWholeAxis, kWholeAxis};
  return {longest_length(call.queries, call.batch),
          call.shared_keys + longest_length(call.keys, call.batch)};
}

BlockMask::BlockMask(const AttentionCall& call)
    : BlockMask(*call.mask, call.q.data.heads, call.dense_mask_index(), reach_of(call)) {
  if (!call.queries.starts && !call.keys.starts) return;
  for (int64_t sequence = 0; sequence < call.batch; ++sequence) {
    starts_.push_back({call.queries.start(sequence), call.keys.start(sequence)});
  }
}

// A run's arrays may be padded beyond the planned lengths, so all blocks are copied.
BlockMask::BlockMask(const Problem& problem)
    : BlockMask(problem.mask, problem.q_heads, {}, {kWholeAxis, kWholeAxis}) {}

BlockGrid BlockMask::grid_for(const AttentionCall& call) const {
  BlockGrid grid = grid_;
  grid.index = call.dense_mask_index();
  return grid;
}

int64_t BlockMask::heads_together(int64_t group, int64_t queries) const {
  constexpr int64_t kLeastRows = 16;  // One vector of the widest instruction set.
  return grid_.q_heads_each < group && std::min(queries, grid_.size.queries) >= kLeastRows ? 1
                                                                                           : group;
}

}  // namespace splitcore
