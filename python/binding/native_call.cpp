#include "native_call.h"

#include <pthread.h>
#include <unistd.h>

namespace splitcore::binding {
namespace {

namespace nb = nanobind;

unsigned long main_thread = 0;  // The only thread on which Python runs signal handlers.

// Returns `torch.get_num_threads()`, or 0 while PyTorch is not loaded.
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

// Translates `Interrupted` by doing nothing. The signal handler's exception, such as
// KeyboardInterrupt, is still set in Python, and so reaches the caller.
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

// Takes the GIL back. If a daemon thread asks for the GIL while the interpreter shuts down, Python
// ends that thread by unwinding its stack, and unwinding out of a destructor would abort the
// process. So such a thread sleeps here until the process exits. Python 3.14 and later do the same
// themselves.
NativeCall::~NativeCall() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    while (true) pause();
  }
}

}  // namespace splitcore::binding
