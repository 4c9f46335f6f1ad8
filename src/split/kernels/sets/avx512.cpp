#define SPLITCORE_SIMD "simd/avx512.h"
#include "split/kernels/stream_split.h"

namespace splitcore {

constinit const SplitKernels kAvx512Split = make_x86_split_kernels();

}  // namespace splitcore
