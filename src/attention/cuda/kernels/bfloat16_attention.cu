#include "attention/cuda/kernels/tensor_attention.h"

namespace splitcore::cuda {

void start_bfloat16_attention(Launch launch, const AttentionJob& job) {
  start_tensor_attention<DType::kBFloat16>(launch, job);
}

}  // namespace splitcore::cuda
