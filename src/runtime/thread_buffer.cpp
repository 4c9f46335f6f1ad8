#include "runtime/thread_buffer.h"

#include <utility>

namespace splitcore {

ThreadBuffer::ThreadBuffer(size_t bytes, Use use)
    : use_(use), buffer_(std::exchange(kept(use), {})) {
  if (buffer_.bytes < bytes) buffer_ = {std::make_unique_for_overwrite<std::byte[]>(bytes), bytes};
}

ThreadBuffer::~ThreadBuffer() {
  if (buffer_.bytes <= (use_ == Use::kCall ? kMostKeptCallBytes : kMostKeptTaskBytes)) {
    kept(use_) = std::move(buffer_);
  }
}

void ThreadBuffer::release() {
  kept(Use::kCall) = {};
  kept(Use::kTask) = {};
}

ThreadBuffer::Buffer& ThreadBuffer::kept(Use use) {
  thread_local Buffer call;
  thread_local Buffer task;
  return use == Use::kCall ? call : task;
}

}  // namespace splitcore
