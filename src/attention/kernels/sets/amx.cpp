#define SPLITCORE_SIMD "simd/amx.h"
#include "attention/kernels/dot_product/tile_product.h"

namespace splitcore {

constinit const DotKernels kAmxInt8Dots = make_tile_int8();
constinit const DotKernels kAmxBFloat16Dots = make_tile_bfloat16();

}  // namespace splitcore
