#include "api/check_extras.h"

#include <cmath>

#include "api/check_device.h"
#include "core/overlap.h"

namespace splitcore {
namespace {

void check_positions(const char* name, const StoredRows& rows, const AttentionCall& call) {
  if (!rows.scales_by_position) return;
  const RowArray& scale = *rows.scale;
  if (scale.batch != call.batch) {
    fail(name, " has scales for ", scale.batch, " sequences; expected ", call.batch);
  }
  for (int64_t index = 0; index < call.batch; ++index) {
    const int64_t keys = call.keys.length(index);
    if (keys > 0 && rows.scale_token(keys - 1) >= scale.tokens) {
      fail(name, " has ", scale.tokens, " scales along the tokens; expected enough for the ", keys,
           " keys of sequence ", index);
    }
  }
}

RowArray check_channels(const char* name, const TensorView& values, const Outputs& outputs,
                        const AttentionCall& call) {
  check_tensor(name, values, {DType::kFloat32});
  check_on_cpu(name, values);
  check_shape(name, values.shape, {call.out.heads, call.out.width});
  check_not_overwritten(outputs, name, values);
  return as_rows(values, {.batch = -1, .head = 0, .token = -1, .element = 1});
}

}  // namespace

CallExtras check_extras(const detail::Extras& extras, const Inputs& inputs, const Outputs& outputs,
                        const AttentionOptions& options, const AttentionCall& call) {
  check_on_cpu("q", inputs.q.data);
  check_positions("k", call.own.k, call);
  check_positions("v", call.own.v, call);
  if (!std::isfinite(extras.bias_scale)) {
    fail("bias_scale is ", extras.bias_scale, "; expected a finite float32");
  }
  CallExtras checked{.bias_scale = extras.bias_scale};

  if (extras.out_scale.has_value() != extras.out_offset.has_value()) {
    fail("only one of out_scale and out_offset was given; expected both or neither");
  }
  if (extras.out_scale) {
    checked.int8_out = {check_channels("out_scale", *extras.out_scale, outputs, call),
                        check_channels("out_offset", *extras.out_offset, outputs, call)};
  }

  const auto check_statistic = [&](const char* name, const MutableTensorView& statistic) {
    check_row_output(name, statistic, outputs.out.shape);
    check_on_cpu(name, statistic);
    check_not_overwritten(outputs, name, statistic);
    for_each_input(inputs, options.sequences, options.mask, options.scoring,
                   [&](const Name& input_name, const TensorView& input) {
                     check_disjoint(name, statistic, input_name, input);
                   });
    return as_rows(statistic, AxisOrder::of(inputs.layout).without_elements());
  };
  if (extras.row_max) checked.row_max = check_statistic("row_max", *extras.row_max);
  if (extras.row_sum) checked.row_sum = check_statistic("row_sum", *extras.row_sum);

  if (const auto& scale = extras.weight_scale) {
    if (!extras.row_max) fail("row_max is missing; expected it with weight_scale");
    if (!(*scale > 0 && std::isfinite(*scale))) {
      fail("weight_scale is ", *scale, "; expected a positive, finite number");
    }
  }
  return checked;
}

}  // namespace splitcore
