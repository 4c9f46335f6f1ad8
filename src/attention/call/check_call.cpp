#include "attention/call/check_call.h"

#include <algorithm>
#include <cmath>

#include "attention/call/check_blocks.h"
#include "attention/call/check_problem.h"
#include "attention/call/mask_shape.h"

namespace splitcore {
namespace {

// Checks a bias or `mask.keep`, and returns it as rows.
RowArray check_dense_mask(const Name& name, const TensorView& tensor, DTypes dtypes,
                          CallMemory& memory, AttentionCall& call) {
  check_tensor(name, tensor, dtypes);
  memory.add_input(name, tensor);
  if (const MaskShape wanted = dense_mask_shape(call); !wanted.admits(tensor.shape)) {
    fail(name, " has shape ", tensor.shape, "; expected it to broadcast to ", wanted.dims());
  }
  const RowArray rows = as_rows(tensor, AxisOrder::trailing(tensor.shape.rank()));
  if (rows.tokens != 1) call.queries.limit_gpu_lengths(rows.tokens);
  if (rows.width != 1) call.keys.limit_gpu_lengths(rows.width - call.shared_keys);
  return rows;
}

// Checks a tree mask, and returns it as rows. The mask is square, and its side is the longest query
// length or, in a padded batch, q's token count. The side also limits query lengths on the GPU.
RowArray check_tree(const TensorView& tree, CallMemory& memory, AttentionCall& call) {
  check_tensor("mask.tree", tree, {DType::kBool});
  memory.add_input("mask.tree", tree);
  const Dims& shape = tree.shape;
  if (shape.rank() == 3) call.queries.limit_gpu_lengths(shape[1]);
  const int64_t side = longest_length(call.queries, call.batch);
  if (shape.rank() != 3 || (shape[0] != 1 && shape[0] != call.batch) || shape[1] != shape[2] ||
      (shape[1] != side && (call.varlen || shape[1] != call.queries.capacity))) {
    fail("mask.tree has shape ", shape, "; expected [", call.batch, " or 1, ", side, ", ", side,
         "]");
  }
  return as_rows(tree, {.batch = 0, .head = -1, .token = 1, .element = 2});
}

// Checks an array of shape [query heads] or, with `may_have_batch`, also [batch, query heads].
RowArray check_per_head(const Name& name, const TensorView& values, bool may_have_batch,
                        CallMemory& memory, const AttentionCall& call) {
  check_tensor(name, values, kFloatDTypes);
  memory.add_input(name, values);
  const int64_t heads = call.q.data.heads;
  const int rank = values.shape.rank();
  const bool batched = may_have_batch && rank == 2;
  check_shape(name, values.shape, batched ? Dims{call.batch, heads} : Dims{heads});
  return as_rows(values, {.batch = rank - 2, .head = rank - 1, .token = -1, .element = -1});
}

void check_scoring(const Scoring& scoring, CallMemory& memory, AttentionCall& call) {
  call.compute = scoring.compute;
  call.dropout = check_dropout(scoring.dropout, call.device);
  call.scale = scoring.scale.value_or(1 / std::sqrt(static_cast<float>(call.qk_width())));
  if (!std::isfinite(call.scale)) fail("scale is ", call.scale, "; expected a finite float32");
  call.softcap = scoring.softcap;
  if (const auto& cap = call.softcap;
      cap && !(*cap > 0 && std::isnormal(*cap) && std::isnormal(1 / *cap))) {
    fail("softcap is ", *cap, "; expected a positive, finite number");
  }
  if (scoring.bias) call.bias = check_dense_mask("bias", *scoring.bias, kFloatDTypes, memory, call);
  if (const auto& slopes = scoring.alibi_slopes) {
    call.alibi_slopes =
        check_per_head("alibi_slopes", *slopes, /*may_have_batch=*/true, memory, call);
  }
  if (scoring.sinks)
    call.sinks = check_per_head("sinks", *scoring.sinks, /*may_have_batch=*/false, memory, call);
}

void add_operands(const Inputs& inputs, CallMemory& memory) {
  memory.add_operand("q", inputs.q);
  memory.add_operand("k", inputs.k);
  memory.add_operand("v", inputs.v);
  if (const auto& prefix = inputs.shared_prefix) {
    memory.add_operand("shared_prefix[0]", prefix->k);
    memory.add_operand("shared_prefix[1]", prefix->v);
  }
  if (const auto& extra = inputs.qk_extra) {
    memory.add_operand("qk_extra[0]", extra->q);
    memory.add_operand("qk_extra[1]", extra->k);
  }
}

}  // namespace

void check_options(const Inputs& inputs, const Outputs& outputs, const CallOptions& options,
                   CallMemory& memory, AttentionCall& call) {
  check_outputs(outputs, result_shape(inputs, call), call.dtype, memory);
  const AxisOrder axes = AxisOrder::of(inputs.layout);
  call.out = as_rows(outputs.out, axes);
  if (outputs.lse) call.lse = as_rows(*outputs.lse, axes.without_elements());
  check_input_options(inputs, options, memory, call);
}

void check_input_options(const Inputs& inputs, const CallOptions& options, CallMemory& memory,
                         AttentionCall& call) {
  add_operands(inputs, memory);
  check_sequences(inputs, options.sequences, options.planned, memory, call);
  const MaskParts& mask = options.mask;
  check_band(mask.band, call.batch);
  call.mask = &mask.band;
  if (mask.tree) call.tree = check_tree(*mask.tree, memory, call);
  if (mask.keep)
    call.keep = check_dense_mask("mask.keep", *mask.keep, {DType::kBool}, memory, call);
  check_blocks(mask.band, call);
  if (mask.partial_blocks != nullptr) check_partial_blocks(*mask.partial_blocks, memory, call);
  check_scoring(options.scoring, memory, call);
  call.gpu = memory.placement().gpu();
}

}  // namespace splitcore
