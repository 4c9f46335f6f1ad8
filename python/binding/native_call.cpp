#include "native_call.h"

#include <pthread.h>
#include <unistd.h>

namespace splitcore::binding {
namespace {

namespace nb = nanobind;

unsigned long main_thread = 0;  // Python runs signal handlers on no other.

// `torch.get_num_threads()`, or 0 while PyTorch is not loaded.
int pytorch_threads() {
  static const nb::handle kModule = nb::str("torch._C").release();
  static nb::handle get_num_threads;
  if (!get_num_threads.is_valid()) {
    const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), kModule.ptr());
    if (!module.is_valid() || !nb::hasattr(module, "get_num_threads")) return 0;
    get_num_threads = nb::object(module.attr("get_num_threads")).release();
  }
  return nb::cast<int>(get_num_threads());
}

// Runs the handlers of pending signals, and returns whether one raised an exception.
bool signal_handler_raised() noexcept {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return raised;
}

// The handler's exception, such as KeyboardInterrupt, is still set and so reaches the caller.
void translate_interruption(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    return;
  }
}

}  // namespace

void install_host_hooks() {
  nb::register_exception_translator(translate_interruption);
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, /*child=*/[] { main_thread = PyThread_get_thread_ident(); });
}

Host python_host() {
  return {pytorch_threads(),
          PyThread_get_thread_ident() == main_thread ? signal_handler_raised : nullptr};
}

// While the interpreter shuts down, it ends a daemon thread that asks for the GIL by unwinding its
// stack, and unwinding through a destructor would abort the process. So such a thread sleeps until
// the process exits, as Python itself makes it do from version 3.14.
NativeCall::~NativeCall() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    while (true) pause();
  }
}

}  // namespace splitcore::binding
