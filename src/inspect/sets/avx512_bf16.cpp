#define SPLITCORE_SIMD "simd/avx512.h"
#include "inspect/probe_kernels.h"

namespace splitcore {

constinit const DotProbe kAvx512BFloat16Probe{bfloat16_dots<add_bfloat16_dots>};

}  // namespace splitcore
