#define SPLITCORE_SIMD "simd/avx512.h"
#include "inspect/probe_kernels.h"

namespace splitcore {

constinit const ProbeKernels kAvx512Probes{multiply_adds, read_streams};

}  // namespace splitcore
