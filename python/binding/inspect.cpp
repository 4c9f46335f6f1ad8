// Binds the functions that only the `splitcore plan` and `splitcore bench` commands use.
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "inspect/machine_limits.h"
#include "inspect/machine_plan.h"
#include "native_call.h"
#include "planner_fields.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;
using inspect::MachineKind;
using inspect::Partitioner;

std::string describe_on_machine(const AttentionPlan& plan, MachineKind kind, const nb::dict& fields,
                                Partitioner partitioner) {
  inspect::Machine machine{kind, field(fields, "cores")};
  if (kind == MachineKind::kAscend) machine.ascend_tiles = tiles_from(fields);
  const NativeCall native;
  return inspect::describe_on_machine(plan, machine, partitioner);
}

nb::dict split_grid(const nb::dict& fields) {
  const inspect::SplitGrid grid =
      inspect::split_grid(field<Integers>(fields, "shape"), field(fields, "element_bytes"),
                          cuts_from(fields), field(fields, "cores"));
  nb::dict result;
  result["strategy"] = grid.strategy;
  result["row_cuts"] = grid.row_cuts;
  result["column_cuts_bytes"] = grid.column_cuts_bytes;
  return result;
}

void read_array(const nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>& memory) {
  read_memory(std::as_bytes(std::span(memory.data(), memory.size())));
}

}  // namespace

void bind_inspect(nb::module_& module) {
  nb::enum_<MachineKind>(module, "MachineKind")
      .value("cpu", MachineKind::kCpu)
      .value("ascend", MachineKind::kAscend)
      .value("h100", MachineKind::kH100);
  nb::enum_<Partitioner>(module, "Partitioner")
      .value("heads", Partitioner::kWholeHeads)
      .value("folded", Partitioner::kFolded)
      .value("ascend", Partitioner::kAscend)
      .value("splitcore", Partitioner::kOurs);
  module.def("describe_on_machine", &describe_on_machine, "plan"_a, "kind"_a, "fields"_a,
             "partitioner"_a);
  module.def("split_grid", &split_grid, "fields"_a);
  const nb::call_guard<ShortCall> reads_thread_count;
  module.def("run_multiply_adds", &run_multiply_adds, reads_thread_count);
  module.def("run_bfloat16_dots", &run_bfloat16_dots, reads_thread_count);
  module.def("read_memory", &read_array, "memory"_a, reads_thread_count);
}

}  // namespace splitcore::binding
