#define SPLITCORE_SIMD "simd/avx512.h"
#include "attention/kernels/decode/integer_products.h"
#include "attention/kernels/dot_product/make_kernels.h"

namespace splitcore {

constinit const DotKernels kAvx512VnniDots = make_mixed_int8<add_mixed_byte_dots>();
constinit const DecodeTable kAvx512VnniDecode = make_integer_decode<add_int16_dots>();

}  // namespace splitcore
