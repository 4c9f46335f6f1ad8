// Binds attention with Ascend's additional options, and Ascend's attention and split planners.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include "ascend/attention.h"
#include "bindings.h"
#include "native_call.h"
#include "planner_fields.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;

// Runs attention into outputs that the caller has allocated. `ascend::Options` describes the
// arguments from `bias_scale` on.
void ascend_attention(nb::handle q, nb::handle k, nb::handle v, nb::handle layout,
                      const BorrowedOptions* options, const BorrowedMask* mask, nb::handle out,
                      nb::handle lse, float bias_scale, nb::handle row_max, nb::handle row_sum,
                      nb::handle out_scale, nb::handle out_offset,
                      std::optional<float> weight_scale) {
  BorrowedViews views;
  const Inputs inputs = borrow_inputs(views, q, k, v, layout, options);
  const Outputs outputs{views.mutable_view(out, "out"), views.optional_mutable_view(lse, "lse")};
  const ascend::Options ascend_options{.bias_scale = bias_scale,
                                       .row_max = views.optional_mutable_view(row_max, "row_max"),
                                       .row_sum = views.optional_mutable_view(row_sum, "row_sum"),
                                       .out_scale = views.optional_view(out_scale, "out_scale"),
                                       .out_offset = views.optional_view(out_offset, "out_offset"),
                                       .weight_scale = weight_scale};
  const NativeCall native;
  ascend::attention(inputs, outputs, attention_options(options, mask), ascend_options);
}

ascend::AscendBatch batch_from(const nb::dict& fields) {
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

// Translates an Ascend batch into arguments of `splitcore.plan`. The "mask" entry is a dict of the
// arguments of `splitcore.Mask`.
nb::dict ascend_problem(const nb::dict& fields) {
  const Problem problem = ascend::ascend_problem(batch_from(fields));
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
  const ascend::AscendBatch batch = batch_from(fields);
  const ascend::AscendTiles tiles = tiles_from(fields);
  const ascend::AscendCores cores{field(fields, "cores"), field(fields, "reducers_per_core"),
                                  field(fields, "reduce_rows")};
  const ascend::AscendPlan plan = [&] {
    const NativeCall native;
    return ascend::ascend_plan(batch, tiles, cores);
  }();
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

// Checks a split by Ascend's rules. Returns the size of every piece, and an axis that is not
// negative.
std::pair<Integers, int64_t> ascend_cuts(const nb::dict& fields) {
  Cuts cuts = ascend::ascend_cuts(field<Integers>(fields, "shape"), cuts_from(fields));
  return {std::move(cuts.sizes), cuts.axis};
}

nb::object to_python(const auto& value) { return nb::cast(value); }

nb::object to_python(const ascend::AscendTiling& tiling) {
  nb::dict result;
  result["size"] = tiling.size;
  result["count"] = tiling.count;
  result["last"] = tiling.last;
  return result;
}

nb::object to_python(const ascend::AscendBands& bands) {
  nb::dict result;
  result["count"] = bands.count;
  result["large"] = bands.large;
  result["small"] = bands.small;
  result["large_count"] = bands.large_count;
  return result;
}

// Returns Ascend's plan of a split, with only the fields that the plan's strategy sets.
nb::dict ascend_split_plan(const nb::dict& fields) {
  const ascend::AscendSplitPlan plan = ascend::ascend_split_plan(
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

}  // namespace

void bind_ascend(nb::module_& module) {
  module.def("ascend_attention", &ascend_attention, "q"_a, "k"_a, "v"_a, "layout"_a,
             "options"_a.none(), "mask"_a.none(), "out"_a, "lse"_a.none(), "bias_scale"_a = 1.0,
             "row_max"_a = nb::none(), "row_sum"_a = nb::none(), "out_scale"_a = nb::none(),
             "out_offset"_a = nb::none(), "weight_scale"_a = nb::none());
  module.def("ascend_problem", &ascend_problem, "fields"_a);
  module.def("ascend_plan", &ascend_plan, "fields"_a);
  module.def("ascend_cuts", &ascend_cuts, "fields"_a);
  module.def("ascend_split_plan", &ascend_split_plan, "fields"_a);
}

}  // namespace splitcore::binding
