// Binds attention, plans and merge.
#include "attention/attention.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "attention/merge.h"
#include "attention_options.h"
#include "bindings.h"
#include "inspect/plan_json.h"
#include "native_call.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;

// Returns the dtype of the first of q, k and v that is not quantised, if there is one.
std::optional<DType> float_dtype(const Inputs& inputs) {
  for (const Operand* operand : {&inputs.q, &inputs.k, &inputs.v}) {
    if (!operand->quantization) return operand->data.dtype;
  }
  return std::nullopt;
}

// Checks the name that the user gave as `out_dtype`, and returns that dtype. With an `out`, it must
// be the dtype of `out`. Otherwise it must be the inputs' dtype or float32, or any of the three
// float dtypes if all inputs are quantised.
DType check_out_dtype(std::string_view name, std::optional<DType> input_dtype,
                      const std::optional<MutableTensorView>& out) {
  std::vector<DType> allowed{DType::kBFloat16, DType::kFloat16, DType::kFloat32};
  if (out) {
    allowed = {out->dtype};
  } else if (input_dtype) {
    std::erase_if(allowed,
                  [&](DType dtype) { return dtype != input_dtype && dtype != DType::kFloat32; });
  }
  std::string choices;
  for (const DType dtype : allowed) {
    if (name == traits(dtype).name) return dtype;
    choices.append(choices.empty() ? "" : " or ").append(traits(dtype).name);
  }
  fail<TypeError>("out_dtype is ", name, "; expected ", choices);
}

// Returns the bytes of a contiguous 1-D uint8 array on `device`, or an empty span for None.
std::span<std::byte> borrow_workspace(BorrowedViews& views, nb::handle workspace, Device device) {
  if (workspace.is_none()) return {};
  if (!nb::isinstance<ArrayAs>(workspace)) {
    const nb::dlpack::dltensor bytes = views.borrow(workspace, "workspace");
    if (bytes.dtype == nb::dtype<uint8_t>() && bytes.ndim == 1 &&
        (bytes.shape[0] <= 1 || bytes.strides[0] == 1) && device_of(bytes, "workspace") == device) {
      return {static_cast<std::byte*>(bytes.data) + bytes.byte_offset,
              static_cast<size_t>(bytes.shape[0])};
    }
  }
  fail<TypeError>(
      "workspace is not plain bytes; expected a contiguous 1-D uint8 array on q's device");
}

// Runs `splitcore.attention` if `plan` is null, and `Plan.run` otherwise. Results are allocated by
// `allocate`, with the array library and device of `like`: see `Results`.
//
// Returns (out, lse). The first is None if the caller supplied `out`, and the second is None
// without `return_lse`.
nb::tuple attention(nb::handle q, nb::handle k, nb::handle v, nb::handle layout,
                    const BorrowedOptions* options, const BorrowedMask* mask, bool batch_invariant,
                    const AttentionPlan* plan, nb::handle workspace, nb::handle out,
                    std::optional<std::string_view> out_dtype, bool return_lse, nb::handle allocate,
                    nb::handle like, uintptr_t stream) {
  BorrowedViews views;
  const Inputs inputs = borrow_inputs(views, q, k, v, layout, options);
  PendingAttention call(inputs);

  const std::optional<MutableTensorView> given_out = views.optional_mutable_view(out, "out");
  std::optional<DType> dtype;  // If it stays empty, the result has q's dtype.
  if (out_dtype) {
    dtype = check_out_dtype(*out_dtype, float_dtype(inputs), given_out);
  } else if (inputs.q.quantization) {
    dtype = float_dtype(inputs).value_or(DType::kFloat32);
  }
  const Results results(allocate, like, views);
  const Dims shape = call.output_shape();
  const Results::Result result =
      given_out ? Results::Result{nb::none(), *given_out} : results.make(shape, dtype, "out");
  Outputs outputs{result.view};
  Results::Result lse{nb::none(), {}};
  if (return_lse) {
    lse = results.make(without_last_axis(shape), DType::kFloat32, "lse");
    outputs.lse = lse.view;
  }

  AttentionOptions all = attention_options(options, mask);
  all.batch_invariant = batch_invariant;
  all.stream = as_stream(stream);
  if (plan == nullptr) {
    const NativeCall native;
    call.run(outputs, all, options != nullptr ? options->out_residue : std::nullopt,
             partial_blocks_of(mask));
  } else {
    // The mask's tensors are borrowed again for each run, because PyTorch may have moved them.
    const RunOptions run{all.sequences,
                         all.scoring,
                         all.mask.tree,
                         all.mask.keep,
                         borrow_workspace(views, workspace, inputs.q.data.device),
                         nullptr,
                         all.stream};
    const NativeCall native;
    call.run(*plan, outputs, run);
  }
  return nb::make_tuple(result.memory, lse.memory);
}

// Makes the native plan for `splitcore.plan`.
std::shared_ptr<const AttentionPlan> plan(Integers q_lens, Integers kv_lens, int64_t q_heads,
                                          int64_t kv_heads, int64_t head_dim,
                                          std::optional<int64_t> v_dim, std::string_view dtype,
                                          nb::handle kv_format, const BorrowedMask* mask,
                                          int64_t shared_prefix_len, bool batch_invariant,
                                          std::optional<int64_t> workers, bool cuda,
                                          std::optional<int> gpu) {
  Problem problem{
      .q_lens = std::move(q_lens),
      .kv_lens = std::move(kv_lens),
      .q_heads = q_heads,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .v_dim = v_dim,
      .dtype = dtype_named(dtype, "the plan"),
      .mask = mask != nullptr ? mask->mask : Mask{},
      .shared_prefix_len = shared_prefix_len,
      .batch_invariant = batch_invariant,
  };
  if (!kv_format.is_none()) problem.kv_format = format_named(kv_format, "kv_format");
  const NativeCall native;
  return AttentionPlan::from_user(std::move(problem),
                                  {cuda ? Device::kCuda : Device::kCpu, workers, gpu});
}

// Merges partial results, and returns the new (out, lse). The caller has checked that the two lists
// have the same length.
nb::tuple merge(const nb::list& outs, const nb::list& lses, nb::handle allocate, nb::handle like,
                uintptr_t stream) {
  BorrowedViews views;
  std::vector<PartialResult> parts;
  parts.reserve(outs.size());
  for (size_t index = 0; index < outs.size(); ++index) {
    parts.push_back({views.view(outs[index], entry_name("outs", index)),
                     views.view(lses[index], entry_name("lses", index))});
  }
  const PendingMerge call(parts);
  const Results results(allocate, like, views);
  const Results::Result out = results.make(call.output_shape(), {}, "out");
  const Results::Result lse =
      results.make(without_last_axis(call.output_shape()), DType::kFloat32, "lse");
  {
    const NativeCall native;
    call.run({out.view, lse.view}, nullptr, as_stream(stream));
  }
  return nb::make_tuple(out.memory, lse.memory);
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<AttentionPlan>(module, "Plan")
      .def("worker_costs", &AttentionPlan::worker_costs)
      .def("workspace_bytes", &AttentionPlan::workspace_bytes)
      .def("to_json", &inspect::plan_json);
  module.def("plan", &plan, "q_lens"_a, "kv_lens"_a, "q_heads"_a, "kv_heads"_a, "head_dim"_a,
             "v_dim"_a.none(), "dtype"_a, "kv_format"_a.none(), "mask"_a.none(),
             "shared_prefix_len"_a, "batch_invariant"_a, "workers"_a.none(), "cuda"_a,
             "gpu"_a.none());
  module.def("attention", &attention, "q"_a, "k"_a, "v"_a, "layout"_a.none(), "options"_a.none(),
             "mask"_a.none(), "batch_invariant"_a, "plan"_a.none(), "workspace"_a.none(),
             "out"_a.none(), "out_dtype"_a.none(), "return_lse"_a, "allocate"_a, "like"_a,
             "stream"_a);
  module.def("merge", &merge, "outs"_a, "lses"_a, "allocate"_a, "like"_a, "stream"_a);
}

}  // namespace splitcore::binding
