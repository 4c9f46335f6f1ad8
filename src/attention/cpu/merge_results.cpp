#include "attention/cpu/merge_results.h"

#include <array>
#include <cmath>

#include "attention/cpu/merged_row.h"
#include "attention/kernels/backward_table.h"
#include "core/check.h"
#include "core/integers.h"
#include "core/row_array.h"
#include "core/stated_limits.h"
#include "rows/encoding.h"
#include "runtime/executor.h"
#include "runtime/instruction_set.h"

namespace splitcore {
namespace {

// The fewest elements that are worth a task. Merging them takes about 5 microseconds on Zen 3.
constexpr int64_t kMinTaskMergedElements = 16384;

// The address of the row at `index`, which has an entry for each axis before the width.
template <class Void>
auto* row_at(const BasicTensorView<Void>& tensor, const Dims& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < index.rank(); ++axis) offset += index[axis] * tensor.strides[axis];
  return static_cast<ByteOf<Void>*>(tensor.data) + offset * traits(tensor.dtype).bytes;
}

int64_t element_stride_bytes(const TensorView& tensor) {
  const int last = tensor.shape.rank() - 1;
  return (tensor.shape[last] > 1 ? tensor.strides[last] : 1) * traits(tensor.dtype).bytes;
}

float lse_at(const TensorView& lse, const Dims& index) {
  return *reinterpret_cast<const float*>(row_at(lse, index));
}

int width_of(const TensorView& out) { return static_cast<int>(out.shape[out.shape.rank() - 1]); }

// Converts a row to float32, with zeros up to a whole vector.
void read_row_at(const InstructionSet& set, const TensorView& out, const Dims& index,
                 float* values) {
  set.rows->widen[encoding_of(out.dtype)]({row_at(out, index), 1, width_of(out)},
                                          element_stride_bytes(out), values, kMaxWidth);
}

// Writes values * factor, and `lse` if that is wanted.
void write_row_at(const InstructionSet& set, const Outputs& outputs, const Dims& index,
                  const float* values, float factor, float lse) {
  const MutableTensorView& out = outputs.out;
  set.rows->store[encoding_of(out.dtype)](values, factor, width_of(out), row_at(out, index),
                                          element_stride_bytes(out));
  if (outputs.lse) *reinterpret_cast<float*>(row_at(*outputs.lse, index)) = lse;
}

// Merges one row of the parts. The result's values are written to `values`.
RowResult merge_row(const InstructionSet& set, std::span<const PartialResult> parts,
                    const Dims& index, float* values) {
  std::array<double, kMaxWidth> sums;
  MergedRow merged(set.attention->vectors, sums.data(),
                   round_up(width_of(parts.front().out), set.attention->lanes));
  for (const PartialResult& part : parts) {
    const auto state = SoftmaxState::of_part(lse_at(part.lse, index));
    // An empty part's output may hold anything.
    if (state.empty()) continue;
    read_row_at(set, part.out, index, values);
    merged.add({{state}, values});
  }
  return merged.result(values);
}

// A merge is a softmax over the parts, with their lses as the scores and their outputs as V.
void differentiate_row(const InstructionSet& set, std::span<const PartialResult> parts,
                       const OutputGradients& incoming, std::span<const Outputs> gradients,
                       const Dims& index) {
  static constexpr std::array<float, kMaxWidth> kZeros{};
  const int width = width_of(incoming.out);
  std::array<float, kMaxWidth> out;
  std::array<float, kMaxWidth> d_out;
  std::array<float, kMaxWidth> difference;
  const RowResult merged = merge_row(set, parts, index, out.data());
  read_row_at(set, incoming.out, index, d_out.data());
  const float d_lse = incoming.lse ? lse_at(*incoming.lse, index) : 0;
  for (size_t part = 0; part < parts.size(); ++part) {
    const auto state = SoftmaxState::of_part(lse_at(parts[part].lse, index));
    if (state.empty()) {
      write_row_at(set, gradients[part], index, kZeros.data(), 1, 0);
      continue;
    }
    const float weight = std::exp(state.max - merged.state.max) * merged.state.normaliser();
    read_row_at(set, parts[part].out, index, difference.data());
    set.attention->vectors.blend(difference.data(), 1, merged.values, -merged.factor, width);
    const float excess = set.attention->backward->dot(d_out.data(), difference.data(), width);
    write_row_at(set, gradients[part], index, d_out.data(), weight, weight * (excess + d_lse));
  }
}

// Calls visit(index) for each row of `out`, in parallel.
template <class Visit>
void for_each_row_of(const TensorView& out, Executor& executor, const Visit& visit) {
  const Dims shape = without_last_axis(out.shape);
  const int64_t rows = product(shape);
  const int tasks = task_count(executor, ceil_div(rows * width_of(out), kMinTaskMergedElements));
  run_tasks(executor, tasks, [&](int task) {
    const Range own = even_piece(rows, tasks, task);
    Dims index = shape;
    for (int64_t row = own.begin; row < own.end; ++row) {
      int64_t rest = row;
      for (int axis = shape.rank() - 1; axis >= 0; --axis) {
        index[axis] = rest % shape[axis];
        rest /= shape[axis];
      }
      visit(index);
    }
  });
}

}  // namespace

void merge_results(std::span<const PartialResult> parts, const Outputs& outputs,
                   Executor& executor) {
  const InstructionSet& set = active_set();
  for_each_row_of(outputs.out, executor, [&](const Dims& index) {
    std::array<float, kMaxWidth> values;
    const RowResult result = merge_row(set, parts, index, values.data());
    write_row_at(set, outputs, index, result.values, result.factor, result.state.lse());
  });
}

void differentiate_merge(std::span<const PartialResult> parts, const OutputGradients& incoming,
                         std::span<const Outputs> gradients, Executor& executor) {
  const InstructionSet& set = active_set();
  for_each_row_of(incoming.out, executor, [&](const Dims& index) {
    differentiate_row(set, parts, incoming, gradients, index);
  });
}

}  // namespace splitcore
