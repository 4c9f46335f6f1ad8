#pragma once

#include <algorithm>
#include <optional>

#include "core/stated_limits.h"
#include "geometry/attention_call.h"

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
            call.dtype.value_or(DType::kFloat32),
            call.kv_format,
            v.heads,
            call.group};
  }
  bool operator==(const HeadShape&) const = default;
};

}  // namespace splitcore
