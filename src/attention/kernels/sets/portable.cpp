#include "attention/kernels/make_table.h"

namespace splitcore {

constinit const AttentionKernels kPortableAttention = make_attention_kernels();

}  // namespace splitcore
