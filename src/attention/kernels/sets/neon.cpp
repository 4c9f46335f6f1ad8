#define SPLITCORE_SIMD "simd/neon.h"
#include "attention/kernels/make_table.h"

namespace splitcore {

constinit const AttentionKernels kNeonAttention = make_attention_kernels();

}  // namespace splitcore
