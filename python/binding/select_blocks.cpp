// Binds `select_blocks`.
#include <nanobind/stl/optional.h>

#include "attention_options.h"
#include "bindings.h"
#include "native_call.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;

// Runs `splitcore.select_blocks`. The result is allocated by `allocate`, with the array library of
// `like`: see `Results`.
nb::object new_selected_blocks(nb::handle q, nb::handle k, int64_t block_queries,
                               int64_t block_keys, double keep_mass, std::optional<int64_t> top_k,
                               const BorrowedMask* mask, std::optional<float> scale,
                               nb::handle layout, nb::handle allocate, nb::handle like) {
  BorrowedViews views;
  const Operand queries = views.operand(q, "q");
  const Operand keys = views.operand(k, "k");
  const SelectOptions options{.block_size = {block_queries, block_keys},
                              .keep_mass = keep_mass,
                              .top_k = top_k,
                              .mask = mask != nullptr ? mask->mask : Mask{},
                              .scale = scale,
                              .layout = layout_named(layout)};
  const Results::Result blocks =
      Results(allocate, like, views)
          .make(selected_blocks_shape(queries, keys, options), DType::kBool, "blocks");
  {
    const NativeCall native;
    select_blocks(queries, keys, blocks.view, options);
  }
  return blocks.memory;
}

}  // namespace

void bind_select_blocks(nb::module_& module) {
  module.def("select_blocks", &new_selected_blocks, "q"_a, "k"_a, "block_queries"_a, "block_keys"_a,
             "keep_mass"_a, "top_k"_a.none(), "mask"_a.none(), "scale"_a.none(), "layout"_a.none(),
             "allocate"_a, "like"_a);
}

}  // namespace splitcore::binding
