#pragma once

#include <nanobind/nanobind.h>

#include "runtime/host.h"

namespace splitcore::binding {

// Call once, when the module is imported.
void install_host_hooks();

// This Python process as the library's host: PyTorch's thread count, if PyTorch is loaded, and on
// the main thread a check for signals. It needs the GIL.
Host python_host();

// The scope of a call into the library: Python is the host, and the GIL is released.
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

// The scope of a call that is too short to release the GIL, but reads the thread count.
struct ShortCall : HostScope {
  ShortCall() : HostScope(python_host()) {}
};

}  // namespace splitcore::binding
