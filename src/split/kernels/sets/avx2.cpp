#define SPLITCORE_SIMD "simd/avx2.h"
#include "split/kernels/stream_split.h"

namespace splitcore {

constinit const SplitKernels kAvx2Split = make_x86_split_kernels();

}  // namespace splitcore
