// The loops of quantize, dequantize and write_kv, for arguments that have passed their checks.
#pragma once

#include <span>

#include "cache/row_encoder.h"
#include "core/pages.h"
#include "splitcore/executor.h"

namespace splitcore {

// Tokens to copy from one array to another, for every head.
struct TokenMove {
  SlotRun from;
  SlotRun to;
};

// Copies tokens from `source` to `target`, converting them to its dtype or format. If each token
// has its own scales, they are chosen and written too. Other scales are used as they are.
void move_tokens(const RowArray& source, const MutableStoredRows& target,
                 std::span<const TokenMove> moves, Executor& executor);

// Magnitudes greater than `above` and no greater than `up_to`. NaNs count as greater than infinity.
struct Magnitudes {
  float above;
  float up_to;
};
inline constexpr float kGreatestNaN = std::bit_cast<float>(0x7FFFFFFF);

// Whether any value that the moves read has a magnitude within `magnitudes`.
bool any_within(const RowArray& source, std::span<const TokenMove> moves, Magnitudes magnitudes,
                Executor& executor);
// Whether every scale is finite and not zero.
bool all_usable(const RowArray& scales);

// Chooses scales for `source`, and writes them and its codes. The target has the source's shape,
// and float32 or E8M0 scales.
void quantize_rows(const RowArray& source, const MutableStoredRows& target, Executor& executor);
// Writes the values that `source` stands for to `out`, which is float32.
void dequantize_rows(const StoredRows& source, const MutableRowArray& out, Executor& executor);

}  // namespace splitcore
