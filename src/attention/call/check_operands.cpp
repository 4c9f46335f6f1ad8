#include "attention/call/check_operands.h"

#include "attention/call/check_problem.h"
#include "core/check_operand.h"

namespace splitcore {
namespace {

void check_size(const Name& name, std::string_view what, int64_t size, std::string_view whose,
                int64_t expected) {
  if (size != expected) fail(name, " has ", what, " ", size, "; expected ", whose, " ", expected);
}

// Checks that `rows` has the batch size, token count and head count of `like`. Widths may differ.
void check_same_rows(const Name& name, const RowArray& rows, std::string_view whose,
                     const RowArray& like, bool heads_may_broadcast = false) {
  check_size(name, "batch size", rows.batch, whose, like.batch);
  check_size(name, "token count", rows.tokens, whose, like.tokens);
  if (heads_may_broadcast && rows.heads == 1) return;
  check_size(name, "head count", rows.heads, whose, like.heads);
}

// Returns a view of columns [first, first + width) of a shared prefix's keys, with their scales.
StoredRows columns_of(StoredRows rows, int64_t first, int64_t width) {
  const int64_t granule = rows.mx_axis == BlockAxis::kDim ? kMxBlock : 1;
  const int64_t per_byte = holds_pairs(rows.data.dtype) ? 2 : 1;
  if (first % granule != 0 || first % per_byte != 0) {
    fail("qk_extra starts at column ", first,
         " of the shared prefix's keys; expected it to start a byte and a block of their format");
  }
  const auto cut = [&](RowArray& array, int64_t skipped, int64_t kept) {
    if (array.tokens > 0) array.data += skipped * array.element_stride_bytes;
    array.width = kept;
  };
  cut(rows.data, first / per_byte, width);
  for (auto* factors : {&rows.scale, &rows.offset}) {
    if (*factors && (*factors)->width > 1)
      cut(**factors, first / granule, ceil_div(width, granule));
  }
  return rows;
}

KvRows check_shared_prefix(const SharedPrefix& prefix, Layout layout, const AttentionCall& call,
                           std::optional<DType>& dtype) {
  if (prefix.k.data.shape.rank() == 4) layout = cache_layout(layout);
  KvRows rows{check_operand("shared_prefix[0]", prefix.k, layout, dtype), std::nullopt,
              check_operand("shared_prefix[1]", prefix.v, layout, dtype)};
  const RowArray& k = rows.k.data;
  check_size("shared_prefix[0]", "batch size", k.batch, "exactly", 1);
  check_size("shared_prefix[0]", "head count", k.heads, "k's", call.own.k.data.heads);
  check_size("shared_prefix[0]", "width", k.width, "the dot product's", call.qk_width());
  check_same_rows("shared_prefix[1]", rows.v.data, "its k's", k);
  check_size("shared_prefix[1]", "width", rows.v.data.width, "v's", call.own.v.data.width);
  if (call.q_extra) {
    rows.k_extra = columns_of(rows.k, call.q.data.width, call.q_extra->data.width);
    rows.k = columns_of(rows.k, 0, call.q.data.width);
  }
  return rows;
}

}  // namespace

AttentionCall check_operands(const Inputs& inputs) {
  AttentionCall call;
  call.device = inputs.q.data.device;
  const Layout kv_layout = inputs.page_table ? cache_layout(inputs.layout) : inputs.layout;
  std::optional<DType>& dtype = call.dtype;
  call.q = check_operand("q", inputs.q, inputs.layout, dtype);
  call.own.k = check_operand("k", inputs.k, kv_layout, dtype);
  call.own.v = check_operand("v", inputs.v, kv_layout, dtype);
  const RowArray& q = call.q.data;
  const RowArray& k = call.own.k.data;
  check_heads(q.heads, k.heads);
  if (!inputs.page_table) check_size("k", "batch size", k.batch, "q's", q.batch);
  check_size("k", "width", k.width, "q's", q.width);
  check_same_rows("v", call.own.v.data, "k's", k);
  call.group = q.heads / k.heads;
  call.varlen = inputs.layout == Layout::kThd;
  const auto& quantization = inputs.k.quantization ? inputs.k.quantization : inputs.v.quantization;
  if (quantization) call.kv_format = quantization->format;

  if (const auto& extra = inputs.qk_extra) {
    const RowArray& q_extra =
        call.q_extra.emplace(check_operand("qk_extra[0]", extra->q, inputs.layout, dtype)).data;
    const RowArray& k_extra =
        call.own.k_extra.emplace(check_operand("qk_extra[1]", extra->k, kv_layout, dtype)).data;
    check_same_rows("qk_extra[0]", q_extra, "q's", q);
    check_same_rows("qk_extra[1]", k_extra, "k's", k, /*heads_may_broadcast=*/true);
    check_size("qk_extra[1]", "width", k_extra.width, "qk_extra[0]'s", q_extra.width);
  }
  if (const auto& prefix = inputs.shared_prefix) {
    call.shared_keys =
        call.shared.emplace(check_shared_prefix(*prefix, inputs.layout, call, dtype)).k.data.tokens;
  }
  return call;
}

Dims result_shape(const Inputs& inputs, const AttentionCall& call) {
  Dims shape = inputs.q.data.shape;
  shape[shape.rank() - 1] = call.own.v.data.width;
  return shape;
}

}  // namespace splitcore
