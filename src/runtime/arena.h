#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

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

// Borrows the calling thread's buffer, which is kept between calls: fresh pages cost more than a
// small call does. An executor may start another call on this thread while the first one waits;
// that call finds the buffer gone and makes its own.
class ThreadBuffer {
 public:
  explicit ThreadBuffer(size_t bytes) : buffer_(std::exchange(kept(), {})) {
    if (buffer_.bytes < bytes)
      buffer_ = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};
  }
  ~ThreadBuffer() { kept() = std::move(buffer_); }
  ThreadBuffer(const ThreadBuffer&) = delete;
  ThreadBuffer& operator=(const ThreadBuffer&) = delete;

  std::byte* data() const { return buffer_.memory.get(); }

 private:
  struct Buffer {
    std::unique_ptr<std::byte[]> memory;
    size_t bytes = 0;
  };

  static Buffer& kept() {
    thread_local Buffer buffer;
    return buffer;
  }

  Buffer buffer_;
};

}  // namespace splitcore
