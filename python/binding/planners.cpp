// Python checks the types of the fields in each dict, and the library their values.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "names.h"
#include "native_call.h"
#include "splitcore/detail/machine_plan.h"

namespace splitcore::binding {
namespace {

using Integers = std::vector<int64_t>;
using MaybeInteger = std::optional<int64_t>;

template <class Value = int64_t>
Value field(const nb::dict& fields, const char* name) {
  return nb::cast<Value>(fields[name]);
}

template <class Work>
auto unlocked(const Work& work) {
  const NativeCall native;
  return work();
}

detail::AscendBatch batch_from(const nb::dict& fields) {
  return {.batch = field(fields, "batch"),
          .kv_heads = field(fields, "kv_heads"),
          .group_size = field(fields, "group_size"),
          .queries = {field<MaybeInteger>(fields, "q_len"), field<Integers>(fields, "q_lens"),
                      field<bool>(fields, "q_cumulative")},
          .keys = {field<MaybeInteger>(fields, "kv_len"), field<Integers>(fields, "kv_lens"),
                   field<bool>(fields, "kv_cumulative")},
          .prefix_len = field(fields, "prefix_len"),
          .has_mask = field<bool>(fields, "has_mask"),
          .sparse_mode = field(fields, "sparse_mode"),
          .pre_tokens = field(fields, "pre_tokens"),
          .next_tokens = field(fields, "next_tokens")};
}

detail::AscendTiles tiles_from(const nb::dict& fields) {
  return {field(fields, "tile_rows"), field(fields, "tile_keys"),
          field<std::string_view>(fields, "row_order") == "head_major"};
}

Cuts cuts_from(const nb::dict& fields) {
  return {field<Integers>(fields, "sizes"), field<MaybeInteger>(fields, "pieces"),
          field(fields, "axis")};
}

// As the arguments of `splitcore.plan`, with the mask as those of `Mask`.
nb::dict ascend_problem(const nb::dict& fields) {
  const Problem problem = detail::ascend_problem(batch_from(fields));
  const auto edge = [](const PerSequence& values) {
    const int64_t value = std::get<int64_t>(values);
    return value == Mask::kUnbounded ? MaybeInteger() : value;
  };
  nb::dict mask;
  mask["left"] = edge(problem.mask.left);
  mask["right"] = edge(problem.mask.right);
  mask["align"] = problem.mask.align == Align::kTopLeft ? "top_left" : "bottom_right";
  nb::dict result;
  result["q_lens"] = problem.q_lens;
  result["kv_lens"] = problem.kv_lens;
  result["q_heads"] = problem.q_heads;
  result["kv_heads"] = problem.kv_heads;
  result["shared_prefix_len"] = problem.shared_prefix_len;
  result["mask"] = mask;
  return result;
}

nb::dict ascend_plan(const nb::dict& fields) {
  const detail::AscendBatch batch = batch_from(fields);
  const detail::AscendTiles tiles = tiles_from(fields);
  const detail::AscendCores cores{field(fields, "cores"), field(fields, "reducers_per_core"),
                                  field(fields, "reduce_rows")};
  const detail::AscendPlan plan =
      unlocked([&] { return detail::ascend_plan(batch, tiles, cores); });
  nb::dict result;
  result["used_cores"] = plan.core_ends.size();
  result["max_cost"] = plan.max_cost;
  result["core_ends"] = plan.core_ends;
  result["first_part_index"] = plan.first_part_index;
  result["reductions"] = plan.reductions;
  result["max_parts"] = plan.max_parts;
  result["reducer_ends"] = plan.reducer_ends;
  return result;
}

std::pair<Integers, int64_t> ascend_cuts(const nb::dict& fields) {
  Cuts cuts = detail::ascend_cuts(field<Integers>(fields, "shape"), cuts_from(fields));
  return {std::move(cuts.sizes), cuts.axis};
}

nb::object to_python(const auto& value) { return nb::cast(value); }

nb::object to_python(const detail::AscendTiling& tiling) {
  nb::dict result;
  result["size"] = tiling.size;
  result["count"] = tiling.count;
  result["last"] = tiling.last;
  return result;
}

nb::object to_python(const detail::AscendBands& bands) {
  nb::dict result;
  result["count"] = bands.count;
  result["large"] = bands.large;
  result["small"] = bands.small;
  result["large_count"] = bands.large_count;
  return result;
}

nb::dict ascend_split_plan(const nb::dict& fields) {
  const detail::AscendSplitPlan plan = detail::ascend_split_plan(
      field<Integers>(fields, "shape"), field(fields, "element_bytes"), cuts_from(fields),
      field(fields, "cores"), field(fields, "buffer_bytes"));
  nb::dict result;
  result["strategy"] = plan.strategy;
  result["used_cores"] = plan.used_cores;
  const auto add = [&](const char* name, const auto& value) {
    if (value) result[name] = to_python(*value);
  };
  add("column_ends", plan.column_ends);
  add("row_tiles", plan.row_tiles);
  add("piece_tiles", plan.piece_tiles);
  add("column_tiles", plan.column_tiles);
  add("tiles_per_core", plan.tiles_per_core);
  add("extra_tiles", plan.extra_tiles);
  add("piece", plan.piece);
  add("element_bands", plan.element_bands);
  add("row_bands", plan.row_bands);
  add("column_bands", plan.column_bands);
  add("first_piece", plan.first_piece);
  add("last_piece", plan.last_piece);
  return result;
}

nb::dict split_grid(const nb::dict& fields) {
  const detail::SplitGrid grid =
      detail::split_grid(field<Integers>(fields, "shape"), field(fields, "element_bytes"),
                         cuts_from(fields), field(fields, "cores"));
  nb::dict result;
  result["strategy"] = grid.strategy;
  result["row_cuts"] = grid.row_cuts;
  result["column_cuts_bytes"] = grid.column_cuts_bytes;
  return result;
}

detail::MachinePlan plan_for_machine(const Plan& plan, detail::MachineKind kind,
                                     const nb::dict& fields, detail::Partitioner partitioner) {
  detail::Machine machine{kind, field(fields, "cores")};
  if (kind == detail::MachineKind::kAscend) machine.ascend_tiles = tiles_from(fields);
  return unlocked([&] { return detail::MachinePlan(plan, machine, partitioner); });
}

}  // namespace

void bind_planners(nb::module_& module) {
  nb::enum_<detail::MachineKind>(module, "MachineKind")
      .value("cpu", detail::MachineKind::kCpu)
      .value("ascend", detail::MachineKind::kAscend)
      .value("h100", detail::MachineKind::kH100);
  nb::enum_<detail::Partitioner>(module, "Partitioner")
      .value("heads", detail::Partitioner::kWholeHeads)
      .value("folded", detail::Partitioner::kFolded)
      .value("ascend", detail::Partitioner::kAscend)
      .value("splitcore", detail::Partitioner::kOurs);
  nb::class_<detail::MachinePlan>(module, "MachinePlan")
      .def("to_json", &detail::MachinePlan::to_json)
      .def("on_cpu", &detail::MachinePlan::on_cpu);
  module.def("plan_for_machine", &plan_for_machine);
  module.def("split_grid", &split_grid);
  module.def("ascend_problem", &ascend_problem);
  module.def("ascend_plan", &ascend_plan);
  module.def("ascend_cuts", &ascend_cuts);
  module.def("ascend_split_plan", &ascend_split_plan);
}

}  // namespace splitcore::binding
