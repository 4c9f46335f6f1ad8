// The back end's calls to the CUDA runtime: device queries, memory and error handling.
#include <map>
#include <mutex>

#include "core/check.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/runtime_calls.h"

namespace splitcore::cuda {
namespace {

int attribute_of(int gpu, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, gpu), "asking about the GPU");
  return value;
}

int current_gpu() {
  int gpu = 0;
  check(cudaGetDevice(&gpu), "looking for a GPU");
  return gpu;
}

// Creates the library's own memory pool on a GPU. CUDA's default one does not suit: it gives its
// memory back at each synchronisation, and its settings belong to the user.
cudaMemPool_t make_pool(int gpu) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = gpu;
  uint64_t kept_bytes = 256 << 20;
  cudaMemPool_t pool = nullptr;
  // The pool is made in relaxed capture mode, because the library's first call may come while a
  // graph is being captured, and must not disturb the capture.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "making a memory pool");
  cudaError_t status = cudaMemPoolCreate(&pool, &properties);
  if (status == cudaSuccess) {
    status = cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes);
  }
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "making a memory pool");
  return pool;
}

cudaMemPool_t pool_of(int gpu) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[gpu];
  if (pool == nullptr) pool = make_pool(gpu);
  return pool;
}

}  // namespace

int multiprocessors(std::optional<int> gpu) {
  const int index = gpu ? *gpu : current_gpu();
  check_capability(index);
  return attribute_of(index, cudaDevAttrMultiProcessorCount);
}

std::optional<int> gpu_of(const void* address) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address), "looking for a tensor's GPU");
  if (attributes.type != cudaMemoryTypeDevice && attributes.type != cudaMemoryTypeManaged)
    return {};
  return attributes.device;
}

std::byte* allocate(Queue queue, size_t bytes) {
  const OnGpu on_gpu(queue.gpu);
  check_capability(on_gpu.index());
  void* memory = nullptr;
  check(cudaMallocFromPoolAsync(&memory, bytes, pool_of(on_gpu.index()), queue.stream),
        "allocating a workspace");
  return static_cast<std::byte*>(memory);
}

// Errors are ignored here. Freeing fails only if the context is broken, and the next call reports
// that.
void release(Queue queue, std::byte* memory) noexcept {
  try {
    const OnGpu on_gpu(queue.gpu);
    check(cudaFreeAsync(memory, queue.stream), "freeing a workspace");
  } catch (const CudaError&) {
  }
}

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the caller's own checks do not find it again.
  fail<CudaError>("CUDA failed while ", doing, ": ", cudaGetErrorString(status), " (",
                  cudaGetErrorName(status), ")");
}

void check_capability(int gpu) {
  const int major = attribute_of(gpu, cudaDevAttrComputeCapabilityMajor);
  if (major >= 8) return;
  fail<CudaError>("GPU ", gpu, " has compute capability ", major, ".",
                  attribute_of(gpu, cudaDevAttrComputeCapabilityMinor), "; expected 8.0 or more");
}

OnGpu::OnGpu(std::optional<int> gpu) : previous_(current_gpu()), index_(gpu.value_or(previous_)) {
  if (index_ != previous_) check(cudaSetDevice(index_), "choosing the tensors' GPU");
}

OnGpu::~OnGpu() {
  if (index_ != previous_) cudaSetDevice(previous_);
}

}  // namespace splitcore::cuda
