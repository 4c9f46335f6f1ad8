#define SPLITCORE_SIMD "simd/avx512.h"
#include "attention/kernels/decode/bfloat16_products.h"
#include "attention/kernels/dot_product/make_kernels.h"

namespace splitcore {

constinit const DotKernels kAvx512BFloat16Dots = make_bfloat16<add_bfloat16_dots>();
constinit const DecodeTable kAvx512BFloat16Decode = make_bfloat16_decode<add_bfloat16_dots>();

}  // namespace splitcore
