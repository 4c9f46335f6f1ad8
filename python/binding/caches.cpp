#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "bindings.h"
#include "native_call.h"
#include "splitcore/detail/extras.h"

namespace splitcore::binding {
namespace {

QuantizeOptions quantize_options(const nb::dict& fields) {
  return {format_named(fields["format"], "format"), per_named(fields["per"]),
          block_axis_named(fields["block_axis"]), layout_named(fields["layout"])};
}

nb::tuple shapes_for(nb::handle x, const nb::dict& fields) {
  Loans loans;
  const QuantizedShapes shapes = quantized_shapes(loans.view(x, "x"), quantize_options(fields));
  return nb::make_tuple(to_tuple(shapes.data), name_of(shapes.data_dtype), to_tuple(shapes.scale),
                        name_of(shapes.scale_dtype));
}

void quantize_loans(nb::handle x, nb::handle data, nb::handle scale, const nb::dict& fields) {
  Loans loans;
  const TensorView source = loans.view(x, "x");
  const MutableTensorView codes = loans.mutable_view(data, "data");
  const MutableTensorView scales = loans.mutable_view(scale, "scale");
  const QuantizeOptions options = quantize_options(fields);
  const NativeCall native;
  quantize(source, codes, scales, options);
}

void dequantize_loans(nb::handle loan, nb::handle out) {
  Loans loans;
  const Operand operand = loans.operand(loan, "data");
  const MutableTensorView values = loans.mutable_view(out, "out");
  const NativeCall native;
  dequantize(operand, values);
}

void write_kv_loans(const nb::dict& fields, bool last_write_wins) {
  Loans loans;
  const KvCache cache{loans.mutable_operand(fields["k_cache"], "k_cache"),
                      loans.mutable_operand(fields["v_cache"], "v_cache"),
                      loans.optional_view(fields["page_table"], "page_table")};
  const auto starts = nb::cast<std::vector<int64_t>>(fields["starts"]);
  const auto lens = nb::cast<std::optional<std::vector<int64_t>>>(fields["lens"]);
  const NewTokens tokens{loans.view(fields["k"], "k"), loans.view(fields["v"], "v"), starts, lens,
                         layout_named(fields["layout"])};
  const auto shared_slots =
      last_write_wins ? detail::SharedSlots::kLastWriteWins : detail::SharedSlots::kRefuse;
  const NativeCall native;
  detail::write_kv(cache, tokens, shared_slots);
}

}  // namespace

void bind_caches(nb::module_& module) {
  module.def("quantized_shapes", &shapes_for);
  module.def("quantize", &quantize_loans);
  module.def("value_shape",
             [](nb::handle loan) { return to_tuple(value_shape(Loans().operand(loan, "data"))); });
  module.def("dequantize", &dequantize_loans);
  module.def("write_kv", &write_kv_loans);
}

}  // namespace splitcore::binding
