#include "api/check_call.h"

#include <algorithm>
#include <cmath>

#include "api/check_batch.h"
#include "api/check_device.h"
#include "api/check_inputs.h"
#include "core/overlap.h"

namespace splitcore {
namespace {

// The length that a mask indexed by position must reach. The kernels compare those on the GPU.
int64_t needed_length(const TokenSpans& spans, int64_t batch) {
  return spans.is_open() ? 0 : longest_length(spans, batch);
}

// A mask that is indexed by slot must match. One indexed by position need only be long enough.
RowArray check_dense_mask(const Name& name, const TensorView& tensor, DTypes dtypes,
                          AttentionCall& call) {
  check_tensor(name, tensor, dtypes);
  const RowArray rows = as_rows(tensor, AxisOrder::trailing(tensor.shape.rank()));
  const bool by_position = call.packed || call.pages;
  const int64_t heads = call.q.data.heads;
  const int64_t queries =
      by_position ? needed_length(call.queries, call.batch) : call.queries.capacity;
  const int64_t keys =
      call.shared_keys + (by_position ? needed_length(call.keys, call.batch) : call.keys.capacity);
  const auto fits = [](int64_t size, int64_t wanted, bool may_be_longer = false) {
    return size == 1 || size == wanted || (may_be_longer && size > wanted);
  };
  if (tensor.shape.rank() > 4 || !fits(rows.batch, call.batch) || !fits(rows.heads, heads) ||
      !fits(rows.tokens, queries, by_position) || !fits(rows.width, keys, by_position)) {
    fail(name, " has shape ", tensor.shape, "; expected it to broadcast to ",
         Dims{call.batch, heads, queries, keys});
  }
  if (rows.tokens != 1) call.queries.bound(rows.tokens);
  if (rows.width != 1) call.keys.bound(rows.width - call.shared_keys);
  return rows;
}

// Its side is the longest q, or that with its padding. It bounds lengths that are on the GPU.
RowArray check_tree(const TensorView& tree, AttentionCall& call) {
  check_tensor("mask.tree", tree, {DType::kBool});
  const Dims& shape = tree.shape;
  if (shape.rank() == 3) call.queries.bound(shape[1]);
  const int64_t side = longest_length(call.queries, call.batch);
  if (shape.rank() != 3 || (shape[0] != 1 && shape[0] != call.batch) || shape[1] != shape[2] ||
      (shape[1] != side && (call.packed || shape[1] != call.queries.capacity))) {
    fail("mask.tree has shape ", shape, "; expected [", call.batch, " or 1, ", side, ", ", side,
         "]");
  }
  return as_rows(tree, {.batch = 0, .head = -1, .token = 1, .element = 2});
}

RowArray check_per_head(const Name& name, const TensorView& values, const AttentionCall& call,
                        bool may_have_batch) {
  check_tensor(name, values, kFloatDTypes);
  const int64_t heads = call.q.data.heads;
  const int rank = values.shape.rank();
  const bool batched = may_have_batch && rank == 2;
  check_shape(name, values.shape, batched ? Dims{call.batch, heads} : Dims{heads});
  return as_rows(values, {.batch = rank - 2, .head = rank - 1, .token = -1, .element = -1});
}

void check_scoring(const Scoring& scoring, AttentionCall& call) {
  call.scale = scoring.scale.value_or(1 / std::sqrt(static_cast<float>(call.qk_width())));
  if (!std::isfinite(call.scale)) fail("scale is ", call.scale, "; expected a finite float32");
  call.softcap = scoring.softcap;
  if (const auto& cap = call.softcap;
      cap && !(*cap > 0 && std::isnormal(*cap) && std::isnormal(1 / *cap))) {
    fail("softcap is ", *cap, "; expected a positive, finite number");
  }
  if (scoring.bias) call.bias = check_dense_mask("bias", *scoring.bias, kFloatDTypes, call);
  if (const auto& slopes = scoring.alibi_slopes) {
    call.alibi_slopes = check_per_head("alibi_slopes", *slopes, call, /*may_have_batch=*/true);
  }
  if (scoring.sinks)
    call.sinks = check_per_head("sinks", *scoring.sinks, call, /*may_have_batch=*/false);
}

}  // namespace

void check_outputs(const Outputs& outputs, const Dims& shape, std::optional<DType> dtype) {
  if (dtype == DType::kInt8) {
    check_tensor("out", outputs.out, {DType::kInt8});
  } else {
    if (dtype) check_dtype("out", outputs.out.dtype, {*dtype, DType::kFloat32});
    check_tensor("out", outputs.out, kComputeDTypes);
  }
  check_shape("out", outputs.out.shape, shape);
  check_distinct_elements("out", outputs.out);
  if (!outputs.lse) return;
  check_row_output("lse", *outputs.lse, shape);
  check_disjoint("lse", *outputs.lse, "out", outputs.out);
}

void check_row_output(const Name& name, const MutableTensorView& output, const Dims& shape) {
  check_tensor(name, output, {DType::kFloat32});
  check_shape(name, output.shape, Dims(std::span(shape.begin(), shape.end() - 1)));
  check_distinct_elements(name, output);
}

void check_not_overwritten(const Outputs& outputs, const Name& name, const TensorView& input) {
  check_disjoint("out", outputs.out, name, input);
  if (outputs.lse) check_disjoint("lse", *outputs.lse, name, input);
}

AttentionCall check_call(const Inputs& inputs, const Outputs& outputs, const Sequences& sequences,
                         const MaskParts& mask, const Scoring& scoring, PlannedLengths planned,
                         const detail::Extras* extras) {
  AttentionCall call;
  check_inputs(inputs, call, extras != nullptr ? extras->caches : detail::CacheForms{});
  check_outputs(outputs, result_shape(inputs, call),
                extras != nullptr && extras->out_scale ? DType::kInt8 : call.dtype);
  Placement placement("q", inputs.q.data.device);
  for_each_input(inputs, sequences, mask, scoring,
                 [&](const Name& name, const TensorView& input) { placement.add(name, input); });
  placement.add(outputs);
  call.device = placement.device();
  call.gpu = placement.gpu();
  const AxisOrder axes = AxisOrder::of(inputs.layout);
  call.out = as_rows(outputs.out, axes);
  if (outputs.lse) call.lse = as_rows(*outputs.lse, axes.without_elements());

  check_sequences(inputs, sequences, planned, call);
  check_band(mask.band, call.batch);
  call.mask = &mask.band;
  if (mask.tree) call.tree = check_tree(*mask.tree, call);
  if (mask.keep) call.keep = check_dense_mask("mask.keep", *mask.keep, {DType::kBool}, call);
  check_scoring(scoring, call);
  call.compute = scoring.compute;

  for_each_input(inputs, sequences, mask, scoring, [&](const Name& name, const TensorView& input) {
    check_not_overwritten(outputs, name, input);
  });
  return call;
}

}  // namespace splitcore
