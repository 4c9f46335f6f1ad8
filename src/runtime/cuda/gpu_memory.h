#pragma once

#include <span>

#include "runtime/cuda/backend.h"

namespace splitcore::cuda {

// GPU memory for one call. If the caller gives none, the buffer allocates its own and frees it in
// stream order, so that it stays valid for all work queued during the buffer's life.
class GpuBuffer {
 public:
  GpuBuffer(Queue queue, size_t bytes, std::span<std::byte> given = {})
      : backend_(backend()),
        queue_(queue),
        is_own_(given.empty()),
        data_(is_own_ ? backend_.allocate(queue, bytes) : given.data()) {}
  ~GpuBuffer() {
    if (is_own_) backend_.release(queue_, data_);
  }
  GpuBuffer(const GpuBuffer&) = delete;
  GpuBuffer& operator=(const GpuBuffer&) = delete;

  std::byte* data() const { return data_; }

 private:
  const Backend& backend_;
  Queue queue_;
  bool is_own_;
  std::byte* data_;
};

// A host array, copied to the GPU for the kernels that are queued during this object's life.
template <class Entry>
class GpuTable {
  static_assert(sizeof(Entry) % 16 == 0);

 public:
  GpuTable(Queue queue, std::span<const Entry> entries) : buffer_(queue, entries.size_bytes()) {
    backend().upload(queue, std::as_bytes(entries), buffer_.data());
  }

  const Entry* data() const { return reinterpret_cast<const Entry*>(buffer_.data()); }

 private:
  GpuBuffer buffer_;
};

}  // namespace splitcore::cuda
