#pragma once

#include <cstddef>
#include <cstdint>

#include "core/integers.h"

namespace splitcore {

// Hands out arrays from one buffer, each aligned to a cache line. An arena without a buffer only
// counts bytes, so the code that lays out a workspace can also measure it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* buffer)
      : base_(buffer + (-reinterpret_cast<uintptr_t>(buffer) & (kCacheLineBytes - 1))) {}

  // Returns an uninitialised array, or null if the arena has no buffer.
  template <class T>
  T* take(int64_t count) {
    T* const array = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_bytes_) : nullptr;
    used_bytes_ += round_up(count * sizeof(T), kCacheLineBytes);  // NOLINT(bugprone-sizeof-*)
    return array;
  }

  // The bytes that a buffer of any alignment needs, to hold all the arrays taken so far.
  size_t buffer_bytes() const { return used_bytes_ + kCacheLineBytes; }

 private:
  std::byte* base_ = nullptr;
  size_t used_bytes_ = 0;
};

}  // namespace splitcore
