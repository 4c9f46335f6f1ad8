#pragma once

#include <algorithm>
#include <optional>

#include "attention/call/attention_call.h"
#include "core/stated_limits.h"
#include "splitcore/plan.h"

namespace splitcore {

// The part of a problem that decides block sizes and costs, and does not change with the lengths.
struct HeadShape {
  // The width of q plus that of any `qk_extra`, capped at kMaxWidth. Even when it is capped, a
  // buffer of this width holds a row of either one.
  int qk_width = 0;
  int v_width = 0;
  DType dtype = DType::kFloat32;
  std::optional<Format> kv_format;
  int64_t kv_heads = 1;
  int64_t group = 1;  // Query heads for each KV head.

  static HeadShape of(const AttentionCall& call) {
    const RowArray& v = call.own.v.data;
    return {static_cast<int>(std::min(call.qk_width(), kMaxWidth)),
            static_cast<int>(v.width),
            call.dtype.value_or(DType::kFloat32),
            call.kv_format,
            v.heads,
            call.group};
  }

  static HeadShape of(const Problem& problem) {
    return {static_cast<int>(problem.head_dim),
            static_cast<int>(problem.v_dim.value_or(problem.head_dim)),
            problem.dtype,
            problem.kv_format,
            problem.kv_heads,
            problem.q_heads / problem.kv_heads};
  }

  bool operator==(const HeadShape&) const = default;
};

}  // namespace splitcore
