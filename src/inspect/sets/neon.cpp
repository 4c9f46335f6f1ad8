#define SPLITCORE_SIMD "simd/neon.h"
#include "inspect/probe_kernels.h"

namespace splitcore {

constinit const ProbeKernels kNeonProbes{multiply_adds, read_streams};

}  // namespace splitcore
