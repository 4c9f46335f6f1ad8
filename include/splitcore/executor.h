#pragma once

#include <cstdint>
#include <functional>

struct CUstream_st;

namespace splitcore {

/// A `cudaStream_t`, on which a call with CUDA tensors queues its work. Null is the default stream.
using CudaStream = CUstream_st*;

/// Runs a call's tasks. Derive from it to use your own thread pool in place of OpenMP.
class Executor {
 public:
  virtual ~Executor() = default;

  /// How many tasks can run at once.
  virtual int concurrency() const = 0;

  /// Calls task(0) ... task(count - 1), in any order and on any threads, and returns when all
  /// have ended. Tasks neither throw nor wait for each other.
  virtual void run(int count, const std::function<void(int)>& task) = 0;
};

/// Sets how many shares the built-in executor's work is cut into, from 1 to 4096. It starts no more
/// threads than the process has usable CPUs.
void set_num_threads(int64_t count);

/// At first OMP_NUM_THREADS if that is set, else the smaller of CPU affinity and cgroup quota.
int get_num_threads();

/// Frees the workspace and the plan that the calling thread keeps between calls, and the scratch
/// memory of its built-in pool's threads.
void release_memory();

}  // namespace splitcore
