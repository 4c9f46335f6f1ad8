#pragma once

#include <cstddef>
#include <cstdint>

#include "core/integers.h"

namespace splitcore {

// Hands out cache-aligned arrays from one buffer. Without a buffer it only counts, so the code
// that lays a workspace out is also the code that sizes it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* buffer)
      : base_(buffer + (-reinterpret_cast<uintptr_t>(buffer) & (kCacheLineBytes - 1))) {}

  // The elements are not initialised.
  template <class T>
  T* take(int64_t count) {
    T* const array = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_bytes_) : nullptr;
    used_bytes_ += round_up(count * sizeof(T), kCacheLineBytes);  // NOLINT(bugprone-sizeof-*)
    return array;
  }

  // The size of a buffer, at any address, that holds all that was taken.
  size_t buffer_bytes() const { return used_bytes_ + kCacheLineBytes; }

 private:
  std::byte* base_ = nullptr;
  size_t used_bytes_ = 0;
};

}  // namespace splitcore
