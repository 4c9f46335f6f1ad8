#pragma once

#include <algorithm>

#include "core/stated_limits.h"
#include "geometry/attention_call.h"
#include "kernels/kernel_table.h"
#include "plan/machine_model.h"
#include "splitcore/tensor.h"

namespace splitcore {

struct HeadShape {
  int qk_width = 0;  // No part of the dot product is wider.
  int v_width = 0;
  DType dtype = DType::kFloat32;
  std::optional<Format> kv_format;
  int64_t kv_heads = 1;
  int64_t group = 1;

  static HeadShape of(const AttentionCall& call) {
    const RowArray& v = call.own.v.data;
    return {static_cast<int>(std::min(call.qk_width(), kMaxWidth)),
            static_cast<int>(v.width),
            v.dtype,
            call.kv_format,
            v.heads,
            call.group};
  }
  bool operator==(const HeadShape&) const = default;
};

// How one instruction set runs one head shape: block sizes and their costs.
struct Tiling {
  Tiling(const KernelTable& kernels, HeadShape shape, int workers);

  int most_tile_keys() const { return std::max(model.wide.keys, model.narrow.keys); }
  // A tile is found in memory at once, but goes through the kernels in steps of this many keys.
  int step_keys(bool narrow) const { return narrow ? narrow_step_keys : model.wide.keys; }
  int most_step_keys() const { return std::max(step_keys(true), step_keys(false)); }
  // A width in whole vectors.
  int padded(int width) const;
  // Floats between staged rows: an odd number of cache lines, so that a column spreads over L1.
  static int pitch(int width);

  const KernelTable* kernels;
  HeadShape shape;
  int narrow_step_keys;
  MachineModel model;
};

}  // namespace splitcore
