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

/// Which corner of the score matrix the diagonal passes through.
enum class Align : uint8_t { kBottomRight, kTopLeft };

/// Which keys a query sees. In a sequence of q queries and k keys, query i stands at
/// p = i + offset + (k - q if align is kBottomRight, else 0), and sees key j when
///   p - left <= j <= p + right, or j < prefix,
/// unless `tree` or `keep` hides it.
struct Mask {
  static constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();

  PerSequence left = kUnbounded;
  PerSequence right = kUnbounded;
  Align align = Align::kBottomRight;
  PerSequence offset = int64_t{0};
  PerSequence prefix = int64_t{0};
  /// Boolean [batch or 1, q, q] for the longest q: which of the last q keys each query sees.
  std::optional<TensorView> tree = {};
  /// Boolean; broadcasts to [batch, q_heads, queries, keys].
  std::optional<TensorView> keep = {};

  static Mask causal(Align align = Align::kBottomRight) {
    return {.right = int64_t{0}, .align = align};
  }

  static Mask window(PerSequence left, PerSequence right = int64_t{0},
                     Align align = Align::kBottomRight) {
    return {.left = std::move(left), .right = std::move(right), .align = align};
  }
};

}  // namespace splitcore
