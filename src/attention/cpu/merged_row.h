// A row's results over separate sets of keys, and how they are merged.
#pragma once

#include "attention/geometry/softmax_state.h"
#include "attention/kernels/kernel_table.h"

namespace splitcore {

// A row's softmax state on the CPU. If the weights were rounded, `sum` adds up the rounded ones, so
// that the output is a true mean of V. The lse is that of the unrounded ones.
struct RowState : SoftmaxState {
  float residue = 0;  // The sum of the unrounded weights, less `sum`.

  SoftmaxState unrounded() const { return {max, sum + residue}; }
};

// A row's result over some of its keys. The weighted mean of V is `values` times `factor`, rounded
// to float32. A function that receives a result may overwrite its values.
struct RowResult {
  RowState state;
  float* values;  // Readable up to the next whole vector.
  float factor = 1;
};

// Writes the result's weighted mean of V. `means` may be the result's own values.
inline void write_means(const RowKernels& kernels, const RowResult& result, int width,
                        float* means) {
  kernels.store[kFloat32Row](result.values, result.factor, width,
                             reinterpret_cast<std::byte*>(means), sizeof(float));
}

// Merges a row's partial results in the order given. It sums in float64, so even many results add
// next to no rounding error, and finite values cannot overflow. If only one result is added, its
// weighted mean comes out unchanged, bit for bit.
class MergedRow {
 public:
  // `sums` is the memory for the accumulator. `width`, its length, must be a whole number of
  // vectors.
  MergedRow(const VectorKernels& kernels, double* sums, int width)
      : kernels_(&kernels), sums_(sums), width_(width) {}

  // Merges one more result in. The values of an empty result are not read.
  void add(const RowResult& part);
  // The result over all keys so far, with its values written to `values`.
  RowResult result(float* values) const;

 private:
  const VectorKernels* kernels_;
  double* sums_;  // The sums of exp(score - max_) * v. Not initialised while `sum_` is 0.
  int width_;
  float max_ = kMinusInfinity;
  double sum_ = 0;  // The sum of exp(score - max_).
  double residue_ = 0;
};

}  // namespace splitcore
