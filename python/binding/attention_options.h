// The optional arguments of attention, in two groups that Python builds only if it needs them.
#pragma once

#include "borrowed_views.h"

namespace splitcore::binding {

using Integers = std::vector<int64_t>;

// A `splitcore.Mask`, with its tensors borrowed.
struct BorrowedMask {
  BorrowedViews views;
  Mask mask;
};

// The keywords that `attention` and `Plan.run` both take, with their tensors borrowed.
struct BorrowedOptions {
  // Adds the optional operands to q, k and v.
  void complete(Inputs& inputs) const {
    inputs.page_table = page_table;
    inputs.shared_prefix = shared_prefix;
    inputs.qk_extra = qk_extra;
  }
  // The result borrows from this object.
  Sequences sequences() const { return {q_lens, kv_lens, q_starts, kv_starts, on_gpu}; }

  BorrowedViews views;
  Scoring scoring;
  std::optional<Integers> q_lens;
  std::optional<Integers> kv_lens;
  std::optional<Integers> q_starts;
  std::optional<Integers> kv_starts;
  GpuSequences on_gpu;
  std::optional<TensorView> page_table;
  std::optional<SharedPrefix> shared_prefix;
  std::optional<QkExtra> qk_extra;
};

// The library's inputs. `options` may be null.
Inputs borrow_inputs(BorrowedViews& views, nb::handle q, nb::handle k, nb::handle v,
                     nb::handle layout, const BorrowedOptions* options);

// The library's options for a call without a plan. Either pointer may be null.
AttentionOptions attention_options(const BorrowedOptions* options, const BorrowedMask* mask);

}  // namespace splitcore::binding
