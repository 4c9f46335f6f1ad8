// All that the library asks of a GPU. Nothing here waits for one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "splitcore/executor.h"

namespace splitcore::cuda {

struct AttentionJob;
struct MergeJob;
struct SequenceJob;
struct SplitJob;

struct Queue {
  std::optional<int> gpu;  // By default the current one.
  CudaStream stream = nullptr;
};

struct Launch {
  Queue queue;
  int blocks = 1;

  // For a kernel whose blocks stride over this many units of work.
  static Launch over(int64_t units, Queue queue) {
    constexpr int64_t kMostBlocks = 4096;
    return {queue, static_cast<int>(std::clamp<int64_t>(units, 1, kMostBlocks))};
  }
};

// Each throws `CudaError`.
struct Backend {
  // Refuses a GPU that cannot run the kernels.
  int (*multiprocessors)(std::optional<int> gpu);
  // None for host memory.
  std::optional<int> (*gpu_of)(const void* address);
  std::byte* (*allocate)(Queue, size_t bytes);
  void (*release)(Queue, std::byte* memory) noexcept;
  // The bytes travel as kernel arguments, so `from` is free again at once, and a graph keeps its
  // own copy. `to` and the size are multiples of 16.
  void (*upload)(Queue, std::span<const std::byte> from, std::byte* to);

  void (*check_sequences)(Launch, const SequenceJob&);
  void (*attend)(Launch, const AttentionJob&);
  void (*finish_rows)(Launch, const AttentionJob&);
  void (*merge)(Launch, const MergeJob&);
  void (*split)(Launch, const SplitJob&);
};

// Null in a build without CUDA.
const Backend* built_backend();
// Sends later GPU calls to another build of the kernels, or with null to the built one again. The
// symbol is exported so that the Python tests can install their software model of a GPU.
extern "C" [[gnu::visibility("default")]] void splitcore_use_cuda_backend(const Backend* backend);
// Throws if there is none.
const Backend& backend();

int usual_workers(std::optional<int> gpu);

}  // namespace splitcore::cuda
