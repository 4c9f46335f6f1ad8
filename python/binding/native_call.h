// Scopes for calls into the library. They give it PyTorch's thread count and a way to notice
// Ctrl-C, through the `Host` of runtime/host.h.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/host.h"

namespace splitcore::binding {

// Records which thread is the main one, also across a fork, and registers the translator of
// `Interrupted`. Call it once, when the module is imported.
void install_host_hooks();

// Describes this Python process to the library. The result has PyTorch's thread count if PyTorch is
// loaded, and a check for signals if this is the main thread. The caller must hold the GIL.
Host python_host();

// The scope of a call into the library. While it lives, `python_host()` is the thread's host, and
// the GIL is released.
class NativeCall {
 public:
  NativeCall() : host_(python_host()), thread_(PyEval_SaveThread()) {}
  ~NativeCall();
  NativeCall(const NativeCall&) = delete;
  NativeCall& operator=(const NativeCall&) = delete;

 private:
  HostScope host_;
  PyThreadState* thread_;
};

// A scope that sets the host but keeps the GIL, for short calls that need only the thread count.
struct ShortCall : HostScope {
  ShortCall() : HostScope(python_host()) {}
};

}  // namespace splitcore::binding
