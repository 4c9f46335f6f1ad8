#define SPLITCORE_SIMD "simd/avx512.h"
#include "attention/kernels/decode/tabled_products.h"

namespace splitcore {

constinit const DecodeTable kAvx512VbmiDecode = make_tabled_decode<add_bfloat16_dots>();

}  // namespace splitcore
