// Stands in for this folder in a build without CUDA.
#include "cuda/backend.h"

namespace splitcore::cuda {

const Backend* built_backend() { return nullptr; }

}  // namespace splitcore::cuda
