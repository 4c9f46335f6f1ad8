// Takes the place of cuda_backend.cu in a build without CUDA.
#include "runtime/cuda/backend.h"

namespace splitcore::cuda {

const Backend* built_backend() { return nullptr; }

}  // namespace splitcore::cuda
