// From a row's totals to the output, or to the workspace if the row has other parts.
#pragma once

#include "attention/cuda/kernels/row_block.h"

namespace splitcore::cuda {

// Totals of weighted values are kept multiplied by this. No row has 2^31 keys and no weight is
// above 1, so finite values cannot overflow float32 before they are divided by the sum of the
// weights.
inline constexpr float kAccumulatorScale = 0x1p-32F;

// Where a row's totals go, and what they are multiplied by.
struct RowTarget {
  std::byte* row = nullptr;
  float factor = 1;
};

SPLITCORE_DEVICE RowTarget partial_target(const AttentionJob& job, const JobPartials& rows,
                                          int64_t row, SoftmaxState state, bool stores_state) {
  if (stores_state) rows.states[row] = state;
  return {reinterpret_cast<std::byte*>(rows.accumulator + row * job.partial_format.width)};
}

// `state` is over all of the row's keys.
SPLITCORE_DEVICE RowTarget output_target(const AttentionJob& job, QueryRow place,
                                         SoftmaxState state, bool stores_state) {
  float weight = 1;
  if (job.sinks.data != nullptr) {
    const float sink = read_float(job.sinks.dtype, job.sinks.row(0, place.head, 0));
    weight = state.merge(SoftmaxState::from_lse(sink)).own;
  }
  const int64_t slot = job.sequences[place.sequence].q_start + place.query;
  if (stores_state && job.lse.data != nullptr) {
    store(job.lse.row(place.sequence, place.head, slot), state.lse());
  }
  return {job.out.row(place.sequence, place.head, slot),
          weight * state.normaliser() / kAccumulatorScale};
}

// A row's totals over more and more of its keys, four columns wide.
struct MergedQuad {
  SoftmaxState state;
  Quad accumulator{};

  // An empty part's totals may hold anything.
  SPLITCORE_DEVICE void absorb(SoftmaxState other, const Quad& other_accumulator) {
    if (other.empty()) return;
    const SoftmaxState::Weights weights = state.merge(other);
    SPLITCORE_UNROLL
    for (int index = 0; index < 4; ++index) {
      accumulator.at[index] =
          fmaf(accumulator.at[index], weights.own, other_accumulator.at[index] * weights.other);
    }
  }
};

// A block's results in shared memory, in a part for each warp that took keys of its own.
template <int kParts, int kRows, int kWidth>
struct BlockResults {
  // The padding spreads a tensor core's rows over the banks.
  alignas(16) float accumulator[kParts][kRows][kWidth + 8];
  SoftmaxState states[kParts][kRows];
  RowTarget targets[kRows];

  // All threads call it, after a barrier. The rows are the task's from `first`.
  SPLITCORE_DEVICE void write(const AttentionJob& job, const Task& task, int first,
                              const BlockRow* rows) {
    const bool is_whole = task.first_partial_row == Item::kWholeBlock;
    if (const int row = thread_index(); row < kRows) {
      const SoftmaxState state = merge_states(row);
      const int64_t partial_row = task.first_partial_row + first + row;
      if (!rows[row].is_used()) {
        targets[row] = {};
      } else if (is_whole) {
        targets[row] = output_target(job, rows[row].place, state, /*stores_state=*/true);
      } else {
        targets[row] = partial_target(job, job.parts, partial_row, state, /*stores_state=*/true);
      }
    }
    barrier();
    const RowFormat& format = is_whole ? job.out_format : job.partial_format;
    for (int index = 4 * thread_index(); index < kRows * kWidth; index += 4 * kBlockThreads) {
      const int row = index / kWidth;
      const int column = index % kWidth;
      const RowTarget target = targets[row];
      if (target.row == nullptr || column >= format.width) continue;
      store_quad(format, target.row, column, merge_accumulators(row, column), target.factor);
    }
  }

 private:
  // Leaves each part's weight in place of its sum.
  SPLITCORE_DEVICE SoftmaxState merge_states(int row) {
    SoftmaxState state = states[0][row];
    if constexpr (kParts > 1) {
      for (int part = 1; part < kParts; ++part) state.merge(states[part][row]);
      for (int part = 0; part < kParts; ++part) {
        states[part][row].sum = SoftmaxState(state).merge(states[part][row]).other;
      }
    }
    return state;
  }

  SPLITCORE_DEVICE Quad merge_accumulators(int row, int column) const {
    if (kParts == 1) return load<Quad>(&accumulator[0][row][column]);
    Quad sum{};
    SPLITCORE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const auto values = load<Quad>(&accumulator[part][row][column]);
      SPLITCORE_UNROLL
      for (int index = 0; index < 4; ++index) {
        sum.at[index] = fmaf(values.at[index], states[part][row].sum, sum.at[index]);
      }
    }
    return sum;
  }
};

}  // namespace splitcore::cuda
