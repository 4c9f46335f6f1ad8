#define SPLITCORE_SIMD "simd/avx2.h"
#include "attention/kernels/x86_table.h"

namespace splitcore {

constinit const AttentionKernels kAvx2Attention = make_x86_attention_kernels();

}  // namespace splitcore
