#pragma once

#include <span>

#include "geometry/attention_call.h"
#include "cpu/sequence.h"
#include "cpu/tiling.h"
#include "geometry/softmax_state.h"

namespace splitcore {

// The unmerged rows of split blocks.
struct PartialRows {
  SoftmaxState* states = nullptr;
  float* totals = nullptr;  // [rows][pitch]
  int pitch = 0;

  float* totals_of(int64_t row) const { return totals + row * pitch; }
};

// What all the tasks of one run share.
struct RunContext {
  AttentionCall call;
  const Tiling& tiling;
  const KernelTable& kernels;
  std::span<const Sequence> sequences;
  PartialRows partials;
};

}  // namespace splitcore
