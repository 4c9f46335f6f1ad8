// Binds the classes and helpers that Python uses to pass arrays to C++ and to take results back.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "bindings.h"
#include "borrowed_views.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;

void init_codes(Codes* self, nb::object data, nb::object scale, nb::object offset,
                nb::handle format, nb::handle block_axis, std::optional<int64_t> width) {
  new (self) Codes{std::move(data),
                   std::move(scale),
                   std::move(offset),
                   format_named(format, "format"),
                   block_axis_named(block_axis),
                   width};
}

// Returns an array's shape and the name of its dtype. `name` is the argument's, for errors.
nb::tuple describe(nb::handle array, std::string_view name) {
  const TensorView view = BorrowedViews().view(array, name);
  return nb::make_tuple(to_tuple(view.shape), traits(view.dtype).name);
}

// Returns a DLPack exporter for a result that NumPy allocated, so that another array library can
// import the result. NumPy cannot export dtypes such as bfloat16 by itself.
auto export_result(nb::handle array) {
  const MutableTensorView view = BorrowedViews().mutable_view(array, "the result");
  const std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  return nb::ndarray<nb::array_api>(view.data, shape.size(), shape.data(), array,
                                    view.strides.begin(), dlpack_dtype(view.dtype),
                                    nb::device::cpu::value);
}

// Asks Linux to back a large new result with huge pages. With 4 KiB pages, its page faults cost 4%
// of the `prefill` benchmark. NumPy asks for huge pages by itself, but PyTorch does not. The
// request is only advice, so a failure is ignored.
void prefer_huge_pages(
    [[maybe_unused]] const nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>& memory) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(memory.data()) % kHugePageBytes;
  if (memory.size() < skipped + kHugePageBytes) return;
  madvise(memory.data() + skipped, (memory.size() - skipped) / kHugePageBytes * kHugePageBytes,
          MADV_HUGEPAGE);
#endif
}

bool is_writable(nb::handle array) {
  nb::ndarray<> writable;
  return nb::try_cast(array, writable, /*convert=*/false);
}

}  // namespace

void bind_arrays(nb::module_& module) {
  nb::class_<ArrayAs>(module, "ArrayAs")
      .def(nb::init<nb::object, nb::str>(), "integers"_a, "dtype"_a);
  nb::class_<Codes>(module, "Codes")
      .def("__init__", &init_codes, "data"_a, "scale"_a, "offset"_a.none(), "format"_a.none(),
           "block_axis"_a.none(), "width"_a.none());
  module.def("describe", &describe, "array"_a, "name"_a);
  module.def("export_result", &export_result, "array"_a);
  module.def("is_writable", &is_writable, "array"_a);
  module.def("prefer_huge_pages", &prefer_huge_pages, "memory"_a.noconvert());
}

}  // namespace splitcore::binding
