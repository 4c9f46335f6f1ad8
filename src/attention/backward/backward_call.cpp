#include "attention/backward/backward_call.h"

#include "attention/call/check_call.h"

namespace splitcore {
namespace {

// Checks the array for the gradient of `input`, if there is one, and returns it as rows.
std::optional<MutableRowArray> check_gradient(const char* name,
                                              const std::optional<MutableTensorView>& gradient,
                                              const std::optional<TensorView>& input,
                                              AxisOrder axes, CallMemory& memory) {
  if (!gradient) return std::nullopt;
  if (!input) fail(name, " is given, but the call has no such input; expected it to be empty");
  check_tensor(name, *gradient, {input->dtype, DType::kFloat32});
  check_shape(name, gradient->shape, input->shape);
  memory.add_output(name, *gradient);
  return as_rows(*gradient, axes);
}

// Refuses, by name, the inputs and options that have no gradient.
void check_differentiable(const Inputs& inputs, Compute compute) {
  const auto refuse_if = [](bool is_used, const auto&... what) {
    if (is_used) fail(what..., ", which has no gradient; expected a call that needs none");
  };
  refuse_if(inputs.page_table.has_value(), "page_table makes this a paged call");
  refuse_if(inputs.shared_prefix.has_value(), "shared_prefix gives this call a shared prefix");
  refuse_if(compute == Compute::kInt8, "compute is \"int8\"");
  const auto check = [&](const char* name, const Operand& operand) {
    refuse_if(operand.quantization.has_value(), name, " is a quantised operand");
    refuse_if(operand.data.device != Device::kCpu, name, " is a CUDA tensor");
  };
  check("q", inputs.q);
  check("k", inputs.k);
  check("v", inputs.v);
  if (inputs.qk_extra) {
    check("qk_extra[0]", inputs.qk_extra->q);
    check("qk_extra[1]", inputs.qk_extra->k);
  }
}

}  // namespace

BackwardCall check_backward(const Inputs& inputs, const PartialResult& result,
                            const OutputGradients& incoming, const Gradients& gradients,
                            const AttentionOptions& options, const PrivateInputs& more) {
  const Scoring& scoring = options.scoring;
  check_differentiable(inputs, scoring.compute);
  BackwardCall call;
  AttentionCall& forward = call.forward = check_operands(inputs);
  call.batch_invariant = options.batch_invariant;

  CallMemory memory("q", inputs.q.data);
  const AxisOrder axes = AxisOrder::of(inputs.layout);
  const auto d_q = check_gradient("gradients.q", gradients.q, inputs.q.data, axes, memory);
  const auto d_k = check_gradient("gradients.k", gradients.k, inputs.k.data, axes, memory);
  const auto d_v = check_gradient("gradients.v", gradients.v, inputs.v.data, axes, memory);
  const auto& extra = inputs.qk_extra;
  const auto d_q_extra =
      check_gradient("gradients.q_extra", gradients.q_extra,
                     extra ? std::optional(extra->q.data) : std::nullopt, axes, memory);
  const auto d_k_extra =
      check_gradient("gradients.k_extra", gradients.k_extra,
                     extra ? std::optional(extra->k.data) : std::nullopt, axes, memory);
  const auto rank_of = [](const std::optional<TensorView>& input) {
    return input ? input->shape.rank() : 0;
  };
  call.d_bias = check_gradient("gradients.bias", gradients.bias, scoring.bias,
                               AxisOrder::trailing(rank_of(scoring.bias)), memory);
  call.d_sinks = check_gradient("gradients.sinks", gradients.sinks, scoring.sinks,
                                {-1, rank_of(scoring.sinks) - 1, -1, -1}, memory);

  const Dims shape = result_shape(inputs, forward);
  check_input("out", result.out, {inputs.q.data.dtype, DType::kFloat32}, shape, memory);
  check_input("lse", result.lse, {DType::kFloat32}, without_last_axis(shape), memory);
  check_incoming(incoming, shape, result.out.dtype, memory);
  call.out = as_rows(result.out, axes);
  call.has_all_keys = more.has_all_keys;
  if (const auto& out_residue = more.out_residue) {
    check_input("out_residue", *out_residue, {DType::kBFloat16}, shape, memory);
    call.out_residue = as_rows(*out_residue, axes);
  }
  call.lse = as_rows(result.lse, axes.without_elements());
  if (incoming.lse) call.d_lse = as_rows(*incoming.lse, axes.without_elements());
  check_input_options(inputs, {options.sequences, {options.mask, more.partial_blocks}, scoring},
                      memory, forward);

  call.pairs = {{forward.q.data, forward.own.k.data, forward.scale, d_q, d_k},
                {as_rows(incoming.out, axes), forward.own.v.data, 1, std::nullopt, d_v}};
  if (forward.q_extra && forward.own.k_extra) {
    call.pairs.push_back(
        {forward.q_extra->data, forward.own.k_extra->data, forward.scale, d_q_extra, d_k_extra});
  }
  return call;
}

}  // namespace splitcore
