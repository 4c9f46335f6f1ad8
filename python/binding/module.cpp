#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "arguments.h"
#include "bindings.h"
#include "native_call.h"
#include "splitcore/detail/machine.h"

namespace splitcore::binding {
namespace {

nb::dict info_dict() {
  const Info facts = info();
  nb::dict result;
  result["version"] = facts.version;
  result["isa"] = facts.isa;
  result["isas"] = facts.isas;
  result["threads"] = facts.threads;
  result["cuda_built"] = facts.cuda_built;
  return result;
}

// The shape and dtype of a loan.
std::pair<std::vector<int64_t>, std::string_view> describe(nb::handle loan, std::string_view name) {
  const TensorView view = Loans().view(loan, name);
  return {{view.shape.begin(), view.shape.end()}, name_of(view.dtype)};
}

// A loan as a DLPack exporter of its true dtype.
auto export_loan(nb::handle loan) {
  const MutableTensorView view = Loans().mutable_view(loan, "the result");
  const std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  return nb::ndarray<nb::array_api>(view.data, shape.size(), shape.data(), loan,
                                    view.strides.begin(), dlpack_dtype(view.dtype),
                                    nb::device::cpu::value);
}

// Faulting a large new result in 4 KiB at a time costs 4% of `prefill`. NumPy asks for huge pages
// itself; PyTorch does not. It is only advice, so a refusal changes nothing.
void prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  const uintptr_t skipped = -address % kHugePageBytes;
  if (bytes < skipped + kHugePageBytes) return;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  madvise(reinterpret_cast<void*>(address + skipped),
          (bytes - skipped) / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

bool is_writable(nb::handle array) {
  nb::ndarray<> writable;
  return nb::try_cast(array, writable, /*convert=*/false);
}

void read_memory(const nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>& memory) {
  detail::read_memory(std::as_bytes(std::span(memory.data(), memory.size())));
}

void use_cuda_backend(uintptr_t address) {
  detail::use_cuda_backend(
      reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

// The base class, as a std::invalid_argument, becomes ValueError.
void translate_type_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  // Plans and masks may well live until the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_type_error);
  install_host_hooks();
  const nb::call_guard<ShortCall> reads_thread_count;
  module.attr("__version__") = detail::version();
  module.def("info", &info_dict, reads_thread_count);
  module.def("set_num_threads", &set_num_threads);
  module.def("get_num_threads", &get_num_threads, reads_thread_count);
  module.def("release_memory", &release_memory, reads_thread_count);
  module.def("describe", &describe);
  module.def("is_writable", &is_writable);
  module.def("prefer_huge_pages", &prefer_huge_pages);
  module.def("export", &export_loan);
  module.def("use_isa", &detail::use_isa);
  module.def("use_cuda_backend", &use_cuda_backend);
  module.def("run_multiply_adds", &detail::run_multiply_adds, reads_thread_count);
  module.def("read_memory", &read_memory, reads_thread_count);
  bind_attention(module);
  bind_caches(module);
  bind_planners(module);
  bind_split(module);
}

}  // namespace splitcore::binding
