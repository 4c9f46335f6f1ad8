#include "attention/cuda/kernels/tensor_attention.h"

namespace splitcore::cuda {

void start_float16_attention(Launch launch, const AttentionJob& job) {
  start_tensor_attention<DType::kFloat16>(launch, job);
}

}  // namespace splitcore::cuda
