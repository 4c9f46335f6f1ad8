// The modelled machine, as the C++ and Python tests drive it. It has two GPUs of compute capability
// 8.0 and one of 7.5. Queued work runs only when a test waits for it, so whatever a kernel takes
// from the host is long gone by then.
#pragma once

#include <cstddef>

struct CUstream_st;

#pragma GCC visibility push(default)
extern "C" {

// For `splitcore_use_cuda_backend`.
const void* model_backend();

// Makes host memory count as that GPU's. Under AddressSanitizer, only kernels may then touch it.
void model_add_memory(const void* data, size_t bytes, int gpu);
void model_remove_memory(const void* data);
// The library's own allocations that are not yet freed.
size_t model_pool_allocations();
// Later allocations of more than this fail.
void model_limit_allocations(size_t bytes);
int model_current_gpu();

// Streams and graphs live until the program ends.
CUstream_st* model_new_stream(int gpu);
size_t model_queued(CUstream_st* stream);
void model_synchronize(CUstream_st* stream);
// Takes what is queued as a graph, and queues a graph again.
const void* model_capture(CUstream_st* stream);
void model_replay(const void* graph, CUstream_st* stream);
}
#pragma GCC visibility pop
