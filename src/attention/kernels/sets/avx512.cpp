#define SPLITCORE_SIMD "simd/avx512.h"
#include "attention/kernels/x86_table.h"

namespace splitcore {

constinit const AttentionKernels kAvx512Attention = make_x86_attention_kernels();

}  // namespace splitcore
