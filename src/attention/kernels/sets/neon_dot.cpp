#define SPLITCORE_SIMD "simd/neon.h"
#include "attention/kernels/dot_product/make_kernels.h"

namespace splitcore {

constinit const DotKernels kNeonInt8Dots =
    make_dot_kernels<VectorProduct<SignedBytes, SignedBytes, IntVec, add_signed_byte_dots>,
                     VectorProduct<OffsetBytes, ByteWeights, IntVec, add_unsigned_byte_dots>>();

}  // namespace splitcore
