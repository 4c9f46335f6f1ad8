#include "api/check_call.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "core/overlap.h"
#include "core/stated_limits.h"
#include "geometry/band.h"

namespace splitcore {
namespace {

RowArray check_operand(std::string_view name, const TensorView& tensor, Layout layout,
                       DTypes dtypes) {
  const AxisOrder axes = AxisOrder::of(layout);
  if (tensor.shape.rank() != axes.element + 1) {
    fail(name, " has shape ", tensor.shape, "; expected ", axes.element + 1, " axes for layout '",
         layout, "'");
  }
  const int64_t width = tensor.shape[axes.element];
  if (width < 1 || width > kMaxWidth) {
    fail(name, " has width ", width, "; expected 1 to ", kMaxWidth);
  }
  check_tensor(name, tensor, dtypes);
  if (layout != Layout::kThd && tensor.shape[axes.token] > kMaxTokens) {
    fail(name, " has ", tensor.shape[axes.token], " tokens; expected at most ", kMaxTokens);
  }
  return as_rows(tensor, axes);
}

TokenSpans check_spans(std::string_view name, const Lengths& lens, const AttentionCall& call,
                       int64_t capacity) {
  if (!lens) {
    if (call.packed) fail(name, " is missing; expected q_lens and kv_lens for layout 'thd'");
    return {lens, capacity};
  }
  check_lengths(name, *lens, call.batch, std::min(capacity, kMaxTokens));
  const int64_t total = std::reduce(lens->begin(), lens->end());
  if (call.packed && total != capacity) {
    fail(name, " adds up to ", total, "; expected the ", capacity, " packed tokens");
  }
  return {lens, capacity};
}

int64_t longest(const TokenSpans& spans, int64_t batch) {
  int64_t length = 0;
  for (int64_t index = 0; index < batch; ++index) length = std::max(length, spans.length(index));
  return length;
}

// A padded layout indexes the mask by slot, so it must match. Otherwise it is indexed by position,
// and need only be long enough.
RowArray check_dense_mask(std::string_view name, const TensorView& tensor, DTypes dtypes,
                          const AttentionCall& call) {
  check_tensor(name, tensor, dtypes);
  const RowArray rows = as_rows(tensor, AxisOrder::trailing(tensor.shape.rank()));
  const int64_t queries = call.packed ? longest(call.queries, call.batch) : call.queries.capacity;
  const int64_t keys = call.packed ? longest(call.keys, call.batch) : call.keys.capacity;
  const auto fits = [](int64_t size, int64_t wanted, bool may_be_longer = false) {
    return size == 1 || size == wanted || (may_be_longer && size > wanted);
  };
  if (tensor.shape.rank() > 4 || !fits(rows.batch, call.batch) || !fits(rows.heads, call.q.heads) ||
      !fits(rows.tokens, queries, call.packed) || !fits(rows.width, keys, call.packed)) {
    fail(name, " has shape ", tensor.shape, "; expected it to broadcast to ",
         Dims{call.batch, call.q.heads, queries, keys});
  }
  return rows;
}

}  // namespace

void check_inputs(const Inputs& inputs) {
  const RowArray q = check_operand("q", inputs.q, inputs.layout, kComputeDTypes);
  const RowArray k = check_operand("k", inputs.k, inputs.layout, {q.dtype});
  const RowArray v = check_operand("v", inputs.v, inputs.layout, {q.dtype});
  check_between("the batch size", q.batch, 0, kMaxBatch);
  check_heads(q.heads, k.heads);
  if (k.batch != q.batch) fail("k has batch size ", k.batch, "; expected q's ", q.batch);
  if (k.width != q.width) fail("k has width ", k.width, "; expected q's ", q.width);
  Dims v_shape = inputs.k.shape;
  v_shape[v_shape.rank() - 1] = v.width;
  check_shape("v", inputs.v.shape, v_shape);
}

void check_heads(int64_t q_heads, int64_t kv_heads) {
  check_between("the number of KV heads", kv_heads, 1, kMaxHeads);
  check_between("the number of query heads", q_heads, 1, kMaxHeads);
  if (q_heads % kv_heads != 0) {
    fail("q has ", q_heads, " heads; expected a multiple of the ", kv_heads, " KV heads");
  }
}

void check_lengths(std::string_view name, std::span<const int64_t> lens, int64_t batch,
                   int64_t capacity) {
  if (std::ssize(lens) != batch) {
    fail(name, " has ", lens.size(), " entries; expected one for each of ", batch, " sequences");
  }
  for (size_t index = 0; index < lens.size(); ++index) {
    if (lens[index] < 0 || lens[index] > capacity) {
      fail(name, "[", index, "] is ", lens[index], "; expected 0 to ", capacity);
    }
  }
}

void check_band(const Mask& mask, int64_t batch) {
  const auto check_count = [batch](std::string_view name, const PerSequence& field) {
    const auto* values = std::get_if<std::vector<int64_t>>(&field);
    if (values != nullptr && std::ssize(*values) != batch) {
      fail(name, " has ", values->size(), " entries; expected one value, or one for each of ",
           batch, " sequences");
    }
  };
  check_count("mask.left", mask.left);
  check_count("mask.right", mask.right);
  check_count("mask.offset", mask.offset);
  check_count("mask.prefix", mask.prefix);
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    const int64_t prefix = value_for(mask.prefix, sequence);
    if (prefix < 0) fail("mask.prefix is ", prefix, "; expected 0 or more");
  }
}

void check_outputs(const Outputs& outputs, const Dims& shape, DType dtype) {
  check_tensor("out", outputs.out, {dtype, DType::kFloat32});
  check_shape("out", outputs.out.shape, shape);
  check_distinct_elements("out", outputs.out);
  if (!outputs.lse) return;
  check_tensor("lse", *outputs.lse, {DType::kFloat32});
  check_shape("lse", outputs.lse->shape, Dims(std::span(shape.begin(), shape.end() - 1)));
  check_distinct_elements("lse", *outputs.lse);
  check_disjoint("lse", *outputs.lse, "out", outputs.out);
}

void check_not_overwritten(const Outputs& outputs, std::string_view name, const TensorView& input) {
  check_disjoint("out", outputs.out, name, input);
  if (outputs.lse) check_disjoint("lse", *outputs.lse, name, input);
}

AttentionCall check_call(const Inputs& inputs, const Outputs& outputs, const Sequences& sequences,
                         const Mask& mask, const Scoring& scoring) {
  check_outputs(outputs, output_shape(inputs), inputs.q.dtype);

  const AxisOrder axes = AxisOrder::of(inputs.layout);
  AttentionCall call;
  call.q = as_rows(inputs.q, axes);
  call.k = as_rows(inputs.k, axes);
  call.v = as_rows(inputs.v, axes);
  call.out = as_rows(outputs.out, axes);
  if (outputs.lse) call.lse = as_rows(*outputs.lse, axes.without_elements());
  call.group = call.q.heads / call.k.heads;
  call.packed = inputs.layout == Layout::kThd;
  call.batch = call.packed && sequences.q_lens ? std::ssize(*sequences.q_lens) : call.q.batch;
  check_between("the batch size", call.batch, 0, kMaxBatch);
  call.queries = check_spans("q_lens", sequences.q_lens, call, call.q.tokens);
  call.keys = check_spans("kv_lens", sequences.kv_lens, call, call.k.tokens);

  check_band(mask, call.batch);
  call.mask = &mask;
  if (mask.keep) {
    call.keep = check_dense_mask("mask.keep", *mask.keep, {DType::kBool}, call);
  }

  call.scale = scoring.scale.value_or(1 / std::sqrt(static_cast<float>(call.q.width)));
  if (!std::isfinite(call.scale)) fail("scale is ", call.scale, "; expected a finite float32");
  if (scoring.bias) {
    call.bias = check_dense_mask(
        "bias", *scoring.bias, {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64},
        call);
  }

  for_each_input(inputs, mask, scoring, [&](std::string_view name, const TensorView& input) {
    check_not_overwritten(outputs, name, input);
  });
  return call;
}

}  // namespace splitcore
