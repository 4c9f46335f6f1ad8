#define SPLITCORE_SIMD "simd/avx512.h"
#include "rows/kernels/make_table.h"

namespace splitcore {

constinit const RowKernels kAvx512Rows = make_row_kernels();

}  // namespace splitcore
