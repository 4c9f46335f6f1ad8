#define SPLITCORE_SIMD "simd/neon.h"
#include "attention/kernels/decode/bfloat16_products.h"
#include "attention/kernels/dot_product/make_kernels.h"

namespace splitcore {

constinit const DotKernels kNeonBFloat16Dots = make_bfloat16<add_bfloat16_dots>();
constinit const DecodeTable kNeonBFloat16Decode = make_bfloat16_decode<add_bfloat16_dots>();

}  // namespace splitcore
