#define SPLITCORE_SIMD "simd/avx512.h"
#include "attention/kernels/dot_product/make_kernels.h"

namespace splitcore {

constinit const DotKernels kAvx512BFloat16Dots = make_bfloat16<add_bfloat16_dots>();

}  // namespace splitcore
