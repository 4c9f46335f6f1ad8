// How the Python binding tells the library about the program that it runs in.
#pragma once

#include <exception>

namespace splitcore {

/// What the host program says about the calls that one thread makes.
struct Host {
  /// The size of the host's own OpenMP team, which is PyTorch's thread count, or 0 if it has none.
  int threads = 0;
  /// Null, or a function that is polled ten times a second during long attention calls, on the
  /// calling thread. If it returns true, the call ends early by throwing `Interrupted`.
  bool (*should_stop)() noexcept = nullptr;
};

struct Interrupted : std::exception {};

/// Makes `host` the calling thread's host while it lives.
class HostScope {
 public:
  explicit HostScope(const Host& host);
  ~HostScope();
  HostScope(const HostScope&) = delete;
  HostScope& operator=(const HostScope&) = delete;

 private:
  Host outer_;
};

/// The calling thread's host. Its fields are empty outside a `HostScope`.
const Host& current_host();

}  // namespace splitcore
