// The persistent tensor-core kernel. Each thread block is one worker, and runs that worker's share
// of the plan.
#pragma once

#include "attention/cuda/kernels/start.h"
#include "attention/cuda/kernels/tensor_block.h"
#include "runtime/cuda/launch.h"

namespace splitcore::cuda {

// A thread block's shared memory. One share may hold both prefill and decode tasks, so each kernel
// can run both kinds of tile, in the same memory.
template <DType kDType, int kKernel>
struct TensorMemory {
  using Prefill = TensorBlock<kDType, kKernel, false>;
  using Decode = TensorBlock<kDType, kKernel, true>;

  RowBlockState<Prefill::kRows> block;
  union {
    typename Prefill::Memory prefill;
    typename Decode::Memory decode;
  };
};

template <DType kDType, int kKernel>
SPLITCORE_KERNEL(kBlockThreads, kBlocksPerMultiprocessor)
void tensor_attention(SPLITCORE_ARGUMENT AttentionJob job) {
  using Memory = TensorMemory<kDType, kKernel>;
  auto& memory = *reinterpret_cast<Memory*>(shared_memory());
  for (int index = first_task(job); index < end_task(job); ++index) {
    const Task& task = job.tasks[index];
    if (task.is_decode) {
      run_task<typename Memory::Decode>(job, task, memory.block, memory.decode);
    } else {
      run_task<typename Memory::Prefill>(job, task, memory.block, memory.prefill);
    }
  }
}

// Queues the instantiation of the kernel that `job.kernel` names.
template <DType kDType, int kKernel = 0>
void start_tensor_attention(Launch launch, const AttentionJob& job) {
  if (job.kernel == kKernel) {
    start_kernel<sizeof(TensorMemory<kDType, kKernel>)>(tensor_attention<kDType, kKernel>, launch,
                                                        job);
  } else if constexpr (kKernel + 1 < kTensorKernels) {
    start_tensor_attention<kDType, kKernel + 1>(launch, job);
  }
}

}  // namespace splitcore::cuda
