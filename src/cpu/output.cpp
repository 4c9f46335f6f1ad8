#include "cpu/output.h"

#include <array>

#include "core/stated_limits.h"
#include "cpu/row_reader.h"
#include "kernels/dispatch.h"

namespace splitcore {
namespace {

void write_slot(const RunContext& run, int64_t sequence, int64_t head, int64_t slot,
                SoftmaxState state, const float* totals, float weight = 1) {
  const MutableRowArray& out = run.call.out;
  run.kernels.rows.narrow[encoding_of(out.dtype)](
      totals, weight * state.normaliser(), static_cast<int>(out.width),
      out.row(sequence, head, slot), out.element_stride_bytes);
  if (const auto& lse = run.call.lse) {
    *reinterpret_cast<float*>(lse->row(sequence, head, slot)) = state.lse();
  }
}

void absorb(const RunContext& run, const PartialRows& rows, int64_t row, SoftmaxState& state,
            float* totals) {
  if (rows.states[row].empty()) return;  // Its totals may never have been written.
  const auto weights = state.merge(rows.states[row]);
  run.kernels.rows.blend(totals, weights.own, rows.totals_of(row), weights.other, rows.pitch);
}

}  // namespace

void finish_row(const RunContext& run, QueryRow row, SoftmaxState state, float* totals) {
  const Sequence& sequence = run.sequences[row.sequence];
  if (sequence.is_pooled()) {
    const int64_t pooled_row = (sequence.pool_start + row.query) * run.call.out.heads + row.head;
    if (!run.pool.empty()) {
      run.pooled_rows.put(pooled_row, state, totals);
      return;
    }
    absorb(run, run.pooled_rows, pooled_row, state, totals);
  }
  float weight = 1;
  if (const auto& sinks = run.call.sinks) {
    const float sink = read_scalar(run.kernels.rows, sinks->dtype, sinks->row(0, row.head, 0));
    weight = state.merge(SoftmaxState::from_lse(sink)).own;
  }
  write_slot(run, row.sequence, row.head, sequence.q_start + row.query, state, totals, weight);
}

void merge_and_finish(const RunContext& run, const Merge& merge, Range rows) {
  for (auto row = static_cast<int>(rows.begin); row < rows.end; ++row) {
    const int64_t first = merge.first_partial_row + row;
    SoftmaxState state = run.parts.states[first];
    float* const totals = run.parts.totals_of(first);
    for (int64_t part = 1; part < merge.parts; ++part) {
      absorb(run, run.parts, first + part * merge.block.total_rows(), state, totals);
    }
    finish_row(run, run.row_of(merge.block, row), state, totals);
  }
}

void write_padding(const RunContext& run, int task, int tasks) {
  static constexpr std::array<float, kMaxWidth> kZeros{};
  const AttentionCall& call = run.call;
  if (call.packed) return;
  for (int64_t index = 0; index < call.batch; ++index) {
    const Sequence& sequence = run.sequences[index];
    const int64_t used = sequence.band.queries();
    const int64_t unused = call.out.tokens - used;
    if (unused == 0) continue;
    const Range rows = even_piece(call.out.heads * unused, tasks, task);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t gap = row % unused;
      write_slot(run, index, row / unused, gap < sequence.q_start ? gap : gap + used, {},
                 kZeros.data());
    }
  }
}

}  // namespace splitcore
