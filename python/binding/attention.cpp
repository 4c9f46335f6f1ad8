#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "arguments.h"
#include "bindings.h"
#include "native_call.h"
#include "splitcore/detail/extras.h"

namespace splitcore::binding {
namespace {

using Integers = std::vector<int64_t>;

// One call's arguments. Python sets only the options that the user gave.
struct Call {
  Call(nb::handle q, nb::handle k, nb::handle v, nb::handle layout)
      : inputs{loans.operand(q, "q"), loans.operand(k, "k"), loans.operand(v, "v"),
               layout_named(layout)} {}

  // That of the first operand that is not quantised.
  std::optional<std::string_view> float_dtype() const {
    for (const Operand* operand : {&inputs.q, &inputs.k, &inputs.v}) {
      if (!operand->quantization) return name_of(operand->data.dtype);
    }
    return std::nullopt;
  }

  Device device() const { return inputs.q.data.device; }

  template <class Pair>
  Pair pair(nb::handle loan, std::string_view name) {
    return {loans.operand(loan[0], name), loans.operand(loan[1], name)};
  }

  Sequences sequences() const { return {q_lens, kv_lens, q_starts, kv_starts, on_gpu}; }

  void attend(nb::handle mask, bool batch_invariant) {
    const AttentionOptions options{sequences(),     loans.mask(mask), scoring,
                                   batch_invariant, nullptr,          stream};
    const NativeCall native;
    if (extras) {
      detail::attention(inputs, outputs, options, *extras);
    } else {
      attention(inputs, outputs, options);
    }
  }

  // Each field may be missing.
  void set_extras(const nb::dict& fields) {
    detail::Extras& to = *(extras = std::make_unique<detail::Extras>());
    const auto read = [&]<class Value>(const char* name, Value& field) {
      if (!fields.contains(name)) return;
      if constexpr (std::is_assignable_v<Value&, MutableTensorView>) {
        field = loans.mutable_view(fields[name], name);
      } else {
        field = nb::cast<Value>(fields[name]);
      }
    };
    read("pieces", to.caches.pieces);
    read("k_scales_by_position", to.caches.k_scales_by_position);
    read("v_scales_by_position", to.caches.v_scales_by_position);
    read("bias_scale", to.bias_scale);
    read("row_max", to.row_max);
    read("row_sum", to.row_sum);
    read("out_scale", to.out_scale);
    read("out_offset", to.out_offset);
    read("weight_scale", to.weight_scale);
  }

  std::span<std::byte> workspace(nb::handle loan) {
    const nb::dlpack::dltensor bytes = loans.borrow(loan, "workspace");
    if (bytes.dtype != nb::dtype<uint8_t>() || bytes.ndim != 1 ||
        (bytes.shape[0] > 1 && bytes.strides[0] != 1) ||
        device_of(bytes, "workspace") != device()) {
      throw TypeError(
          "workspace is not plain bytes; expected a contiguous 1-D uint8 array on q's device");
    }
    return {static_cast<std::byte*>(bytes.data) + bytes.byte_offset,
            static_cast<size_t>(bytes.shape[0])};
  }

  // The mask's tensors are lent anew for each run, because PyTorch may have moved their memory.
  void run(const Plan& plan, nb::handle tree, nb::handle keep, nb::handle workspace_loan) {
    RunOptions options{sequences(), scoring, loans.optional_view(tree, "mask.tree"),
                       loans.optional_view(keep, "mask.keep")};
    options.stream = stream;
    if (!workspace_loan.is_none()) options.workspace = workspace(workspace_loan);
    const NativeCall native;
    plan.run(inputs, outputs, options);
  }

  Loans loans;
  Inputs inputs;
  Outputs outputs;
  std::optional<Integers> q_lens;
  std::optional<Integers> kv_lens;
  std::optional<Integers> q_starts;
  std::optional<Integers> kv_starts;
  GpuSequences on_gpu;
  CudaStream stream = nullptr;
  Scoring scoring;
  std::unique_ptr<detail::Extras> extras;
};

auto number_setter(std::optional<float> Scoring::*field) {
  return [field](Call& call, double value) { call.scoring.*field = static_cast<float>(value); };
}

auto tensor_setter(std::optional<TensorView> Scoring::*field, const char* name) {
  return [=](Call& call, nb::handle loan) { call.scoring.*field = call.loans.view(loan, name); };
}

auto lengths_setter(std::optional<TensorView> GpuSequences::*field, const char* name) {
  return [=](Call& call, nb::handle loan) { call.on_gpu.*field = call.loans.view(loan, name); };
}

Plan make_plan(const nb::dict& fields) {
  Loans loans;
  Problem problem{
      .q_lens = nb::cast<Integers>(fields["q_lens"]),
      .kv_lens = nb::cast<Integers>(fields["kv_lens"]),
      .q_heads = nb::cast<int64_t>(fields["q_heads"]),
      .kv_heads = nb::cast<int64_t>(fields["kv_heads"]),
      .head_dim = nb::cast<int64_t>(fields["head_dim"]),
      .v_dim = nb::cast<std::optional<int64_t>>(fields["v_dim"]),
      .dtype = dtype_named(nb::cast<std::string_view>(fields["dtype"]), "the plan"),
      .mask = loans.mask(fields["mask"]),
      .shared_prefix_len = nb::cast<int64_t>(fields["shared_prefix_len"]),
      .batch_invariant = nb::cast<bool>(fields["batch_invariant"]),
  };
  if (const nb::object format = fields["kv_format"]; !format.is_none()) {
    problem.kv_format = format_named(format, "kv_format");
  }
  const PlanOptions options{
      .device = nb::cast<bool>(fields["cuda"]) ? Device::kCuda : Device::kCpu,
      .workers = nb::cast<std::optional<int64_t>>(fields["workers"]),
      .gpu = nb::cast<std::optional<int>>(fields["gpu"]),
  };
  const NativeCall native;
  return Plan(std::move(problem), options);
}

void merge_loans(const nb::list& outs, const nb::list& lses, nb::handle out, nb::handle lse,
                 uintptr_t stream) {
  Loans loans;
  std::vector<PartialResult> parts;
  parts.reserve(outs.size());
  for (size_t index = 0; index < outs.size(); ++index) {
    parts.push_back({loans.view(outs[index], "outs"), loans.view(lses[index], "lses")});
  }
  const Outputs outputs = loans.outputs(out, lse);
  const NativeCall native;
  merge(parts, outputs, nullptr, as_stream(stream));
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def("worker_costs", &Plan::worker_costs)
      .def("workspace_bytes", &Plan::workspace_bytes)
      .def("to_json", &Plan::to_json);

  nb::class_<Call>(module, "Call")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none())
      .def("output_shape", [](const Call& call) { return to_tuple(output_shape(call.inputs)); })
      .def("is_on_gpu", [](const Call& call) { return call.device() == Device::kCuda; })
      .def("float_dtype", &Call::float_dtype)
      .def_rw("q_lens", &Call::q_lens)
      .def_rw("kv_lens", &Call::kv_lens)
      .def_rw("q_starts", &Call::q_starts)
      .def_rw("kv_starts", &Call::kv_starts)
      .def_prop_rw("gpu_q_lens", nullptr, lengths_setter(&GpuSequences::q_lens, "q_lens"))
      .def_prop_rw("gpu_kv_lens", nullptr, lengths_setter(&GpuSequences::kv_lens, "kv_lens"))
      .def_prop_rw("gpu_q_starts", nullptr, lengths_setter(&GpuSequences::q_starts, "q_starts"))
      .def_prop_rw("gpu_kv_starts", nullptr, lengths_setter(&GpuSequences::kv_starts, "kv_starts"))
      .def_prop_rw("stream", nullptr,
                   [](Call& call, uintptr_t stream) { call.stream = as_stream(stream); })
      .def_prop_rw("scale", nullptr, number_setter(&Scoring::scale))
      .def_prop_rw("softcap", nullptr, number_setter(&Scoring::softcap))
      .def_prop_rw("bias", nullptr, tensor_setter(&Scoring::bias, "bias"))
      .def_prop_rw("alibi_slopes", nullptr, tensor_setter(&Scoring::alibi_slopes, "alibi_slopes"))
      .def_prop_rw("sinks", nullptr, tensor_setter(&Scoring::sinks, "sinks"))
      .def_prop_rw("compute", nullptr,
                   [](Call& call, nb::handle name) { call.scoring.compute = compute_named(name); })
      .def_prop_rw("page_table", nullptr,
                   [](Call& call, nb::handle loan) {
                     call.inputs.page_table = call.loans.view(loan, "page_table");
                   })
      .def_prop_rw("shared_prefix", nullptr,
                   [](Call& call, nb::handle loan) {
                     call.inputs.shared_prefix = call.pair<SharedPrefix>(loan, "shared_prefix");
                   })
      .def_prop_rw("qk_extra", nullptr,
                   [](Call& call, nb::handle loan) {
                     call.inputs.qk_extra = call.pair<QkExtra>(loan, "qk_extra");
                   })
      .def_prop_rw("_extras", nullptr, &Call::set_extras)
      .def(
          "set_outputs",
          [](Call& call, nb::handle out, nb::handle lse) {
            call.outputs = call.loans.outputs(out, lse);
          },
          nb::arg(), nb::arg().none())
      .def("attend", &Call::attend, nb::arg().none(), nb::arg())
      .def("run", &Call::run, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none());

  module.def("make_plan", &make_plan);
  module.def("merge", &merge_loans);
}

}  // namespace splitcore::binding
