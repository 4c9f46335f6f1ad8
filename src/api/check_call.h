#pragma once

#include <optional>

#include "api/check_operand.h"
#include "api/check_sequences.h"
#include "geometry/attention_call.h"
#include "splitcore/detail/extras.h"

namespace splitcore {

// `shape` is that of the result, and `dtype` that of the inputs if they have one. For an int8
// result it is int8.
void check_outputs(const Outputs& outputs, const Dims& shape, std::optional<DType> dtype);
// A float32 for each row of a result of this shape.
void check_row_output(const Name& name, const MutableTensorView& output, const Dims& shape);
void check_not_overwritten(const Outputs& outputs, const Name& name, const TensorView& input);

// A mask's band, and the tensors to use with it.
struct MaskParts {
  MaskParts(const Mask& mask) : band(mask), tree(mask.tree), keep(mask.keep) {}
  MaskParts(const Mask& band, const std::optional<TensorView>& tree,
            const std::optional<TensorView>& keep)
      : band(band), tree(tree), keep(keep) {}

  const Mask& band;
  const std::optional<TensorView>& tree;
  const std::optional<TensorView>& keep;
};

// Calls visit(name, tensor) for every tensor that a call reads.
template <class Visit>
void for_each_input(const Inputs& inputs, const Sequences& sequences, const MaskParts& mask,
                    const Scoring& scoring, const Visit& visit) {
  for_each_tensor("q", inputs.q, visit);
  for_each_tensor("k", inputs.k, visit);
  for_each_tensor("v", inputs.v, visit);
  if (const auto& prefix = inputs.shared_prefix) {
    for_each_tensor("shared_prefix[0]", prefix->k, visit);
    for_each_tensor("shared_prefix[1]", prefix->v, visit);
  }
  if (const auto& extra = inputs.qk_extra) {
    for_each_tensor("qk_extra[0]", extra->q, visit);
    for_each_tensor("qk_extra[1]", extra->k, visit);
  }
  if (inputs.page_table) visit("page_table", *inputs.page_table);
  const GpuSequences& on_gpu = sequences.on_gpu;
  if (on_gpu.q_lens) visit("q_lens", *on_gpu.q_lens);
  if (on_gpu.kv_lens) visit("kv_lens", *on_gpu.kv_lens);
  if (on_gpu.q_starts) visit("q_starts", *on_gpu.q_starts);
  if (on_gpu.kv_starts) visit("kv_starts", *on_gpu.kv_starts);
  if (mask.tree) visit("mask.tree", *mask.tree);
  if (mask.keep) visit("mask.keep", *mask.keep);
  if (scoring.bias) visit("bias", *scoring.bias);
  if (scoring.alibi_slopes) visit("alibi_slopes", *scoring.alibi_slopes);
  if (scoring.sinks) visit("sinks", *scoring.sinks);
}

// Checks a whole call, without allocating. Of `extras`, it looks only at the operands' forms.
// `planned` stands in for lengths that `sequences` lacks, and bounds those on the GPU.
AttentionCall check_call(const Inputs& inputs, const Outputs& outputs, const Sequences& sequences,
                         const MaskParts& mask, const Scoring& scoring, PlannedLengths planned = {},
                         const detail::Extras* extras = nullptr);

}  // namespace splitcore
