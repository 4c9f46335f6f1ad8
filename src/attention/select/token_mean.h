#pragma once

#include "attention/kernels/kernel_table.h"
#include "attention/select/select_call.h"
#include "rows/row_reader.h"
#include "runtime/instruction_set.h"

namespace splitcore {

// Averages the rows of q or of k over a block of tokens. Each task has its own.
class TokenMean {
 public:
  TokenMean(Arena& arena, const SelectCall& call, const InstructionSet& set);

  // Writes the mean of those `tokens` whose byte in `used` is 1 to `mean`, which has room for the
  // call's pitch. The others may hold anything, even NaN. The mean of no tokens is 0.
  void average(const StoredRows& source, int64_t sequence, int64_t head, Range tokens,
               const uint8_t* used, float* mean);

 private:
  // Adds up the first `rows` staged rows, and leaves the sum in the first.
  void sum_staged(int rows);

  const VectorKernels& vectors_;
  int pitch_;
  RowReader reader_;
  float* staged_;
  double* sums_;
};

}  // namespace splitcore
