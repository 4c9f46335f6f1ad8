#define SPLITCORE_SIMD "simd/avx2.h"
#include "inspect/probe_kernels.h"

namespace splitcore {

constinit const ProbeKernels kAvx2Probes{multiply_adds, read_streams};

}  // namespace splitcore
