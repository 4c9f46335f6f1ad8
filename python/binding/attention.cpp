#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "bindings.h"

namespace splitcore::binding {
namespace {

using Integers = std::vector<int64_t>;
using Workspace = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

struct PlanWithLoans {
  Loans loans;  // The mask's tensors.
  Plan plan;
};

// One call's arguments. Python sets only the options that the user gave.
struct Call {
  Call(nb::handle q, nb::handle k, nb::handle v, nb::handle layout)
      : inputs{loans.view(q, "q"), loans.view(k, "k"), loans.view(v, "v"), layout_named(layout)} {}

  nb::tuple shape() const {
    nb::list sizes;
    for (const int64_t size : output_shape(inputs)) sizes.append(size);
    return nb::tuple(sizes);
  }

  Sequences sequences() const { return {.q_lens = q_lens, .kv_lens = kv_lens}; }

  void attend(nb::handle mask) {
    const AttentionOptions options{
        .sequences = sequences(), .mask = loans.mask(mask), .scoring = scoring};
    const nb::gil_scoped_release unlocked;
    attention(inputs, outputs, options);
  }

  void run(const PlanWithLoans& plan, nb::handle workspace_loan) const {
    RunOptions options{.sequences = sequences(), .scoring = scoring};
    Workspace workspace;
    if (!workspace_loan.is_none()) {
      if (!nb::try_cast(workspace_loan, workspace, /*convert=*/false)) {
        throw TypeError("workspace is not plain bytes; expected a contiguous 1-D uint8 CPU array");
      }
      options.workspace = std::as_writable_bytes(std::span(workspace.data(), workspace.size()));
    }
    const nb::gil_scoped_release unlocked;
    plan.plan.run(inputs, outputs, options);
  }

  Loans loans;
  Inputs inputs;
  Outputs outputs;
  std::optional<Integers> q_lens;
  std::optional<Integers> kv_lens;
  Scoring scoring;
};

PlanWithLoans make_plan(const nb::dict& fields) {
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
  };
  const PlanOptions options{
      .device = nb::cast<bool>(fields["cuda"]) ? Device::kCuda : Device::kCpu,
      .workers = nb::cast<std::optional<int64_t>>(fields["workers"]),
  };
  const auto plan_unlocked = [&] {
    const nb::gil_scoped_release unlocked;
    return Plan(std::move(problem), options);
  };
  const Plan plan = plan_unlocked();
  return {std::move(loans), plan};
}

void merge_loans(const nb::list& outs, const nb::list& lses, nb::handle out, nb::handle lse) {
  Loans loans;
  std::vector<PartialResult> parts;
  parts.reserve(outs.size());
  for (size_t index = 0; index < outs.size(); ++index) {
    parts.push_back({loans.view(outs[index], "outs"), loans.view(lses[index], "lses")});
  }
  const Outputs outputs = loans.outputs(out, lse);
  const nb::gil_scoped_release unlocked;
  merge(parts, outputs);
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<PlanWithLoans>(module, "Plan")
      .def("worker_costs", [](const PlanWithLoans& self) { return self.plan.worker_costs(); })
      .def("workspace_bytes", [](const PlanWithLoans& self) { return self.plan.workspace_bytes(); })
      .def("to_json", [](const PlanWithLoans& self) { return self.plan.to_json(); });

  nb::class_<Call>(module, "Call")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none())
      .def("output_shape", &Call::shape)
      .def_rw("q_lens", &Call::q_lens)
      .def_rw("kv_lens", &Call::kv_lens)
      .def("set_scale", [](Call& call, double scale) { call.scoring.scale = static_cast<float>(scale); })
      .def("set_bias",
           [](Call& call, nb::handle bias) { call.scoring.bias = call.loans.view(bias, "bias"); })
      .def(
          "set_outputs",
          [](Call& call, nb::handle out, nb::handle lse) {
            call.outputs = call.loans.outputs(out, lse);
          },
          nb::arg(), nb::arg().none())
      .def("attend", &Call::attend, nb::arg().none())
      .def("run", &Call::run, nb::arg(), nb::arg().none());

  module.def("make_plan", &make_plan);
  module.def("merge", &merge_loans);
}

}  // namespace splitcore::binding
