#pragma once

#include <array>
#include <span>

#include "attention/backward/backward_call.h"
#include "attention/backward/backward_plan.h"
#include "attention/cpu/run_context.h"
#include "attention/kernels/backward_table.h"

namespace splitcore {

// The block sizes of a backward pass. They keep a thread's scratch memory and its two slots under
// 4 MiB together.
struct BackwardTiling {
  BackwardTiling(const Tiling& forward, std::span<const OperandPair> pairs);

  int block_rows;  // A whole number of the largest panels.
  KeyRangeSizes ranges;
  // A key's gradients are summed in one row of float32, with each pair's from its first column on.
  std::array<int, kMostPairs> first_column{};
  int key_sums_pitch = 0;

  // The floats in the sums of a whole key range, with the spare keys that the kernels need.
  int64_t key_sums_floats() const { return int64_t{ranges.most_keys + kMaxLanes} * key_sums_pitch; }
};

// What the backward pass needs of a row's forward result. A key's weight is
// exp(score - top) * normaliser.
struct RowTerms {
  float top;            // Usually the lse. It is plus infinity if the row saw nothing.
  float normaliser;     // Usually 1.
  float mean_gradient;  // d_out . out, which is the weighted mean of the weights' gradients.
  float d_lse;
};

// The keys that the band and any block mask show to at least one of some rows.
struct SeenByRows {
  KeySet in_band;
  KeptKeys kept;

  bool has_any(Range keys) const { return kept.keeps_any(in_band.within(keys)); }
  // Shortens `keys` at both ends, to about its first and last key that are seen.
  Range trim(Range keys) const { return kept.trim(in_band.trim(keys)); }
};

// The state that is common to all the tasks of a backward pass.
struct BackwardContext {
  const BackwardCall& call;
  const RunContext& forward;
  const BackwardTiling& tiling;
  const BackwardProducts& products;
  const BlockMask* blocks;        // Null without a block mask.
  RowTerms* row_terms = nullptr;  // One for each row of `out`.
  // For each pair with a 16-bit `d_rows`: see `BackwardDriver::carry_sums`.
  std::array<MutableRowArray, kMostPairs> carried_low_halves{};
  // For each pair: where each KV head's `d_keys` is written. That is `d_keys` itself, unless the
  // heads share one k_extra.
  std::array<std::optional<MutableRowArray>, kMostPairs> head_gradients{};

  RowTerms& terms_of(QueryRow row) const {
    const RowIndex at = forward.index_of(row);
    const int64_t outer = forward.call.varlen ? 0 : at.outer;
    return row_terms[(outer * call.out.heads + at.head) * call.out.tokens + at.slot];
  }
  const Band& band_of(int64_t sequence) const { return forward.sequences[sequence].band; }
  SeenByRows keys_seen_by(const RowRectangle& rows) const {
    return {band_of(rows.sequence).coverage(rows.queries).by_any, forward.kept_for(rows)};
  }
  // The query heads that read a range's keys.
  Range heads_of(const KeyRange& range) const {
    return {range.kv_head * forward.call.group, (range.kv_head + 1) * forward.call.group};
  }
  // How many query heads of a group share a row block in this sequence.
  int64_t heads_together(int64_t sequence) const {
    const int64_t group = forward.call.group;
    return blocks != nullptr ? blocks->heads_together(group, band_of(sequence).queries()) : group;
  }
  // The index in k and v of a range's key.
  RowIndex index_of(const KeyRange& range, int64_t key) const {
    return {range.sequence, range.kv_head, forward.sequences[range.sequence].kv_start + key};
  }

  void write_zeros(const MutableRowArray& array, RowIndex at) const;
  // Stores up to kMaxWidth sums in a row of any float dtype, from `first_column` on.
  void write_sums(const MutableRowArray& array, RowIndex at, int64_t first_column,
                  std::span<const double> sums) const;
};

}  // namespace splitcore
