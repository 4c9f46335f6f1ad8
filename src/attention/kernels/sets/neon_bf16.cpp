#define SPLITCORE_SIMD "simd/neon.h"
#include "attention/kernels/dot_product/make_kernels.h"

namespace splitcore {

constinit const DotKernels kNeonBFloat16Dots = make_bfloat16<add_bfloat16_dots>();

}  // namespace splitcore
