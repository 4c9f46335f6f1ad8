#include "attention/cpu/output.h"

#include <array>

#include "attention/call/hooks.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

// Writes values * factor, less the output's row, which has just been rounded from it.
void write_residue(const RunContext& run, const MutableRowArray& residue, RowIndex at,
                   const float* values, float factor) {
  std::array<float, kMaxWidth> difference;
  run.read_row(read_only(run.call.out), at, difference.data());
  run.kernels.vectors.blend(difference.data(), -1, values, factor, static_cast<int>(residue.width));
  run.write_row(residue, at, difference.data(), 1);
}

// Writes values * factor to one row of the output, and that row's lse.
void write_row(const RunContext& run, RowIndex at, SoftmaxState state, const float* values,
               float factor) {
  const AttentionCall& call = run.call;
  run.write_row(call.out, at, values, factor);
  if (call.out_residue) write_residue(run, *call.out_residue, at, values, factor);
  if (call.lse) *reinterpret_cast<float*>(call.lse->row(at)) = state.lse();
  if (call.hooks != nullptr) call.hooks->record_row(at, state);
}

// Adds the head's sink to the row's denominator.
void add_sink(const RunContext& run, int64_t head, RowResult& result) {
  // The means are rounded first, so that a row has the same bits whether or not it was merged.
  write_means(run.row_kernels, result, run.parts.pitch, result.values);
  const float sink = run.sink_of(head);
  const float keys_sum = result.state.sum;
  const float rescale = result.state.merge(SoftmaxState::from_lse(sink)).own;
  result.state.residue *= rescale;
  result.factor = result.state.empty() ? 0 : keys_sum * rescale / result.state.sum;
}

}  // namespace

void finish_row(const RunContext& run, QueryRow row, RowResult& result) {
  const Sequence& sequence = run.sequences[row.sequence];
  if (sequence.in_cascade()) {
    const int64_t cascade_row = sequence.cascade_row(row, run.call.out.heads);
    if (run.is_cascade()) {
      run.cascade_rows.put(run.row_kernels, cascade_row, result);
      return;
    }
    std::array<double, kMaxWidth> sums;
    MergedRow merged(run.kernels.vectors, sums.data(), run.parts.pitch);
    merged.add(run.cascade_rows.at(cascade_row));
    merged.add(result);
    result = merged.result(result.values);
  }
  if (run.call.sinks) add_sink(run, row.head, result);
  if (run.call.dropout) result.factor *= run.call.dropout->factor;
  write_row(run, run.index_of(row), result.state.unrounded(), result.values, result.factor);
}

void write_padding(const RunContext& run, int task, int tasks) {
  static constexpr std::array<float, kMaxWidth> kZeros{};
  const AttentionCall& call = run.call;
  for (int64_t index = 0; index < call.batch; ++index) {
    const Sequence& sequence = run.sequences[index];
    const int64_t used = sequence.band.queries();
    const int64_t unused = call.out.tokens - used;
    if (unused == 0) continue;
    const Range rows = even_piece(call.out.heads * unused, tasks, task);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t gap = row % unused;
      const int64_t slot = gap < sequence.q_start ? gap : gap + used;
      write_row(run, {index, row / unused, slot}, {}, kZeros.data(), 0);
    }
  }
}

}  // namespace splitcore
