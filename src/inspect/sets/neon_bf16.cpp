#define SPLITCORE_SIMD "simd/neon.h"
#include "inspect/probe_kernels.h"

namespace splitcore {

constinit const DotProbe kNeonBFloat16Probe{bfloat16_dots<add_bfloat16_dots>};

}  // namespace splitcore
