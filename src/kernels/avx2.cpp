#define SPLITCORE_SIMD "kernels/simd/avx2.h"
#include "kernels/make_table.h"

namespace splitcore {

// Figures from `prefill` and decode sweeps on Zen 3.
constinit const KernelTable kAvx2Kernels =
    make_table("avx2", /*narrow_rows=*/16, /*multiply_add_ns=*/0.022);

}  // namespace splitcore
