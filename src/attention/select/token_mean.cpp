#include "attention/select/token_mean.h"

#include <algorithm>

namespace splitcore {
namespace {

// The rows that are staged at once. They fit in L1 at the usual head dimensions.
constexpr int kAveragedRows = 16;

// Prefetches one head's rows of these tokens, unless they follow each other in memory. The CPU's
// own prefetcher finds only those that do.
void prefetch_spaced_rows(const RowArray& array, int64_t sequence, int64_t head, Range tokens) {
  const int64_t row_bytes = array.row_bytes();
  if (!array.has_dense_rows() || array.token_stride_bytes == row_bytes) return;
  for (int64_t token = tokens.begin; token < std::min(tokens.end, array.tokens); ++token) {
    const std::byte* const row = array.row(sequence, head, token);
    for (int64_t at = 0; at < row_bytes; at += kCacheLineBytes) __builtin_prefetch(row + at, 0, 2);
    asm volatile("");  // Without it, g++ 12 takes the function for one with no effect.
  }
}

}  // namespace

TokenMean::TokenMean(Arena& arena, const SelectCall& call, const InstructionSet& set)
    : vectors_(set.attention->vectors),
      pitch_(round_up(call.width(), set.attention->lanes)),
      reader_(arena, *set.rows, kAveragedRows, call.width()),
      staged_(arena.take<float>(kAveragedRows * pitch_)),
      sums_(arena.take<double>(pitch_)) {}

void TokenMean::average(const StoredRows& source, int64_t sequence, int64_t head, Range tokens,
                        const uint8_t* used, float* mean) {
  std::fill_n(sums_, pitch_, 0);
  int64_t total = 0;
  for (int64_t first = tokens.begin; first < tokens.end; first += kAveragedRows) {
    const auto rows = static_cast<int>(std::min<int64_t>(kAveragedRows, tokens.end - first));
    const int64_t used_rows = std::count(used + first, used + first + rows, 1);
    if (used_rows == 0) continue;
    const SlotRun slots{sequence, first, rows};
    reader_.locate(source, SlotRuns{&slots, rows});
    reader_.read_values(head, staged_, pitch_);
    prefetch_spaced_rows(source.data, sequence, head, {first + rows, first + rows + kAveragedRows});
    for (int row = 0; used_rows < rows && row < rows; ++row) {
      if (used[first + row] == 0) std::fill_n(staged_ + row * pitch_, pitch_, 0);
    }
    sum_staged(rows);
    vectors_.add_to_doubles(sums_, 1, staged_, 1, 1, pitch_);
    total += used_rows;
  }
  vectors_.round_doubles(sums_, 1 / static_cast<double>(std::max<int64_t>(total, 1)), pitch_, mean);
}

void TokenMean::sum_staged(int rows) {
  // Each kernel call adds the later half of the rows to the earlier half.
  while (rows > 1) {
    const int half = rows / 2;
    rows -= half;
    vectors_.blend(staged_, 1, staged_ + rows * pitch_, 1, half * pitch_);
  }
}

}  // namespace splitcore
