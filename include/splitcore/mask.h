#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "splitcore/tensor.h"

namespace splitcore {

/// One value for the whole batch, or one for each sequence.
using PerSequence = std::variant<int64_t, std::vector<int64_t>>;

/// Which corner of the score matrix the diagonal passes through. kBottomRight puts the last query
/// at the last key, as decoding needs. kTopLeft puts the first query at the first key.
enum class Align : uint8_t { kBottomRight, kTopLeft };

/// The queries and the keys in one block of `Mask::blocks`. Any positive sizes give the right
/// result, and multiples of 16 are fast on the CPU.
struct BlockSize {
  int64_t queries = 0;
  int64_t keys = 0;
};

/// Which keys each query sees. The default mask hides nothing.
///
/// In a sequence of q queries and k keys, query i has the position
///   p = i + offset + (k - q if align is kBottomRight, else 0).
/// It sees key j when
///   p - left <= j <= p + right, or j < prefix,
/// unless `tree`, `keep` or `blocks` hides that key. The k keys include any shared prefix.
struct Mask {
  /// The value of `left` or `right` that sets no limit on that side.
  static constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();

  /// How many keys a query sees before and after its own position. Either may be negative.
  PerSequence left = kUnbounded;
  PerSequence right = kUnbounded;
  Align align = Align::kBottomRight;
  /// Added to every query's position.
  PerSequence offset = int64_t{0};
  /// The number of leading keys that every query sees, whatever `left` and `right` are.
  PerSequence prefix = int64_t{0};
  /// Which of its sequence's last q keys each query sees, as in speculative decoding. It is boolean
  /// [batch or 1, n, n], where n is the batch's largest q. A sequence with fewer queries uses the
  /// top left corner of the matrix.
  std::optional<TensorView> tree = {};
  /// A dense boolean mask that broadcasts to [batch, q_heads, queries, keys]. False hides a key.
  std::optional<TensorView> keep = {};
  /// A block mask: booleans that broadcast to [batch, q_heads or kv_heads, rows, columns], with one
  /// for each block of `block_size` queries and keys. False hides a block, which then costs
  /// nothing. The planner reads and copies it, so it must be on the CPU even in a call on a GPU.
  std::optional<TensorView> blocks = {};
  /// Required with `blocks`.
  std::optional<BlockSize> block_size = {};

  /// Returns the mask in which each query sees the keys up to its own position.
  static Mask causal(Align align = Align::kBottomRight) {
    return {.right = int64_t{0}, .align = align};
  }

  /// Returns a sliding window. A window of W keys, counting the query's own, has left = W - 1.
  static Mask window(PerSequence left, PerSequence right = int64_t{0},
                     Align align = Align::kBottomRight) {
    return {.left = std::move(left), .right = std::move(right), .align = align};
  }
};

}  // namespace splitcore
