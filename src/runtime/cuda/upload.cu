// Copies host data to the GPU by passing it as kernel arguments. Unlike cudaMemcpyAsync, this needs
// no pinned memory to be asynchronous, and a captured graph keeps the bytes and not their address.
#include <cstring>

#include "core/integers.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/runtime_calls.h"
#include "runtime/cuda/vectors.h"

namespace splitcore::cuda {
namespace {

// The two sizes of argument, in 16-byte chunks. The small one exists because a launch takes longer
// with a larger argument. The large one nearly fills the limit, which is 32 KiB from CUDA 12.1.
constexpr int kSmallChunks = 128;
constexpr int kLargeChunks = 2040;

template <int kChunks>
struct Parcel {
  Chunk* to;
  int count;
  Chunk chunks[kChunks];
};

template <int kChunks>
SPLITCORE_KERNEL(kBlockThreads, 1)
void unpack(SPLITCORE_ARGUMENT Parcel<kChunks> parcel) {
  const int index = block_index() * kBlockThreads + thread_index();
  if (index < parcel.count) parcel.to[index] = parcel.chunks[index];
}

// Queues one launch with as much of `from` as fits, and returns how many bytes that is.
template <int kChunks>
size_t send(Queue queue, std::span<const std::byte> from, std::byte* to) {
  const size_t bytes = std::min(from.size(), kChunks * sizeof(Chunk));
  Parcel<kChunks> parcel{reinterpret_cast<Chunk*>(to), static_cast<int>(bytes / sizeof(Chunk)), {}};
  memcpy(parcel.chunks, from.data(), bytes);
  start_kernel(unpack<kChunks>, {queue, ceil_div(parcel.count, kBlockThreads)}, parcel);
  return bytes;
}

}  // namespace

void start_upload(Queue queue, std::span<const std::byte> from, std::byte* to) {
  for (size_t sent = 0; sent < from.size();) {
    const std::span rest = from.subspan(sent);
    sent += rest.size() > kSmallChunks * sizeof(Chunk) ? send<kLargeChunks>(queue, rest, to + sent)
                                                       : send<kSmallChunks>(queue, rest, to + sent);
  }
}

}  // namespace splitcore::cuda
