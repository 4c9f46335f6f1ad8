#include "cpu/output.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/stated_limits.h"
#include "cpu/row_reader.h"
#include "kernels/dispatch.h"

namespace splitcore {
namespace {

void write_int8(const CallExtras::Int8Output& channels, int64_t head, const float* totals,
                float factor, std::byte* row, int64_t stride) {
  const auto at = [head](const RowArray& values, int64_t column) {
    return *reinterpret_cast<const float*>(values.row(0, head, 0) +
                                           column * values.element_stride_bytes);
  };
  for (int64_t column = 0; column < channels.scale.width; ++column) {
    const float value =
        totals[column] * factor * at(channels.scale, column) + at(channels.offset, column);
    const float code = std::isnan(value) ? 0 : std::rint(std::clamp(value, -128.0F, 127.0F));
    row[column * stride] = static_cast<std::byte>(static_cast<int8_t>(code));
  }
}

void write_slot(const RunContext& run, int64_t sequence, int64_t head, int64_t slot,
                SoftmaxState state, const float* totals, float factor) {
  const MutableRowArray& out = run.call.out;
  const CallExtras* const extras = run.call.extras;
  std::byte* const row = out.row(sequence, head, slot);
  if (extras != nullptr && extras->int8_out) {
    write_int8(*extras->int8_out, head, totals, factor, row, out.element_stride_bytes);
  } else {
    run.kernels.rows.narrow[encoding_of(out.dtype)](totals, factor, static_cast<int>(out.width),
                                                    row, out.element_stride_bytes);
  }
  const auto put = [&](const MutableRowArray& rows, float value) {
    *reinterpret_cast<float*>(rows.row(sequence, head, slot)) = value;
  };
  if (run.call.lse) put(*run.call.lse, state.lse());
  if (extras == nullptr) return;
  if (extras->row_max) put(*extras->row_max, state.max);
  if (extras->row_sum) put(*extras->row_sum, state.sum);
}

}  // namespace

void finish_row(const RunContext& run, QueryRow row, RowResult result) {
  const RowKernels& kernels = run.kernels.rows;
  const int width = run.parts.pitch;
  const Sequence& sequence = run.sequences[row.sequence];
  if (sequence.is_pooled()) {
    const int64_t pooled_row = (sequence.pool_start + row.query) * run.call.out.heads + row.head;
    if (!run.pool.empty()) {
      run.pooled_rows.put(kernels, pooled_row, result);
      return;
    }
    std::array<double, kMaxWidth> totals;
    MergedRow merged(kernels, totals.data(), width);
    merged.add(run.pooled_rows.at(pooled_row));
    merged.add(result);
    result = merged.result(result.values);
  }
  if (const auto& sinks = run.call.sinks) {
    // The means are rounded first, so that a row has the same bits whether or not it was merged.
    write_means(kernels, result, width, result.values);
    const float sink = read_scalar(kernels, sinks->dtype, sinks->row(0, row.head, 0));
    const float keys_sum = result.state.sum;
    const float rescale = result.state.merge(SoftmaxState::from_lse(sink)).own;
    result.factor = result.state.empty() ? 0 : keys_sum * rescale / result.state.sum;
  }
  write_slot(run, row.sequence, row.head, sequence.q_start + row.query, result.state, result.values,
             result.factor);
}

void merge_and_finish(const RunContext& run, const Merge& merge, Range rows) {
  std::array<double, kMaxWidth> totals;
  for (auto row = static_cast<int>(rows.begin); row < rows.end; ++row) {
    const int64_t first = merge.first_partial_row + row;
    MergedRow merged(run.kernels.rows, totals.data(), run.parts.pitch);
    for (int64_t part = 0; part < merge.parts; ++part) {
      merged.add(run.parts.at(first + part * merge.block.total_rows()));
    }
    finish_row(run, run.row_of(merge.block, row), merged.result(run.parts.at(first).values));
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
                 kZeros.data(), 0);
    }
  }
}

}  // namespace splitcore
