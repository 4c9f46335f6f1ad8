#define SPLITCORE_SIMD "simd/neon.h"
#include "rows/kernels/make_table.h"

namespace splitcore {

constinit const RowKernels kNeonRows = make_row_kernels();

}  // namespace splitcore
