#include "cpu/output.h"

#include <array>

#include "core/stated_limits.h"
#include "kernels/dispatch.h"

namespace splitcore {
namespace {

void write_slot(const RunContext& run, int64_t sequence, int64_t head, int64_t slot,
                SoftmaxState state, const float* totals) {
  const MutableRowArray& out = run.call.out;
  run.kernels.rows.narrow[encoding_of(out.dtype)](totals, state.normaliser(),
                                                  static_cast<int>(out.width),
                                                  out.row(sequence, head, slot),
                                                  out.element_stride_bytes);
  if (const auto& lse = run.call.lse) {
    *reinterpret_cast<float*>(lse->row(sequence, head, slot)) = state.lse();
  }
}

}  // namespace

void write_row(const RunContext& run, QueryRow row, SoftmaxState state, const float* totals) {
  const int64_t slot = run.sequences[row.sequence].q_start + row.query;
  write_slot(run, row.sequence, row.head, slot, state, totals);
}

void merge_and_write(const RunContext& run, const Merge& merge, Range rows) {
  const PartialRows& partials = run.partials;
  for (auto row = static_cast<int>(rows.begin); row < rows.end; ++row) {
    const int64_t first = merge.first_partial_row + row;
    SoftmaxState state = partials.states[first];
    float* const totals = partials.totals_of(first);
    for (int64_t part = 1; part < merge.parts; ++part) {
      const int64_t other = first + part * merge.block.total_rows();
      const auto weights = state.merge(partials.states[other]);
      run.kernels.rows.blend(totals, weights.own, partials.totals_of(other), weights.other,
                             partials.pitch);
    }
    write_row(run, row_of_block(merge.block, run.call.group, row), state, totals);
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
