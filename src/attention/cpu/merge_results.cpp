#include "attention/cpu/merge_results.h"

#include <array>

#include "attention/cpu/merged_row.h"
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

void merge_row(const InstructionSet& set, std::span<const PartialResult> parts,
               const Outputs& outputs, const Dims& index) {
  const MutableTensorView& out = outputs.out;
  const auto width = static_cast<int>(out.shape[index.rank()]);
  const int padded = round_up(width, set.attention->lanes);
  std::array<double, kMaxWidth> sums;
  std::array<float, kMaxWidth> values;
  MergedRow merged(set.attention->vectors, sums.data(), padded);
  for (const PartialResult& part : parts) {
    const auto state =
        SoftmaxState::of_part(*reinterpret_cast<const float*>(row_at(part.lse, index)));
    // An empty part's output may hold anything.
    if (state.empty()) continue;
    const std::byte* const row = row_at(part.out, index);
    set.rows->widen[encoding_of(part.out.dtype)]({row, 1, width}, element_stride_bytes(part.out),
                                                 values.data(), padded);
    merged.add({{state}, values.data()});
  }
  const RowResult result = merged.result(values.data());
  set.rows->store[encoding_of(out.dtype)](result.values, result.factor, width, row_at(out, index),
                                          element_stride_bytes(out));
  if (outputs.lse) *reinterpret_cast<float*>(row_at(*outputs.lse, index)) = result.state.lse();
}

}  // namespace

void merge_results(std::span<const PartialResult> parts, const Outputs& outputs,
                   Executor& executor) {
  const InstructionSet& set = active_set();
  const Dims& shape = parts.front().lse.shape;
  const int64_t rows = product(shape);
  const int64_t elements = rows * outputs.out.shape[shape.rank()];
  const int tasks = task_count(executor, ceil_div(elements, kMinTaskMergedElements));
  run_tasks(executor, tasks, [&](int task) {
    const Range own = even_piece(rows, tasks, task);
    Dims index = shape;
    for (int64_t row = own.begin; row < own.end; ++row) {
      int64_t rest = row;
      for (int axis = shape.rank() - 1; axis >= 0; --axis) {
        index[axis] = rest % shape[axis];
        rest /= shape[axis];
      }
      merge_row(set, parts, outputs, index);
    }
  });
}

}  // namespace splitcore
