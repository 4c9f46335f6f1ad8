#define SPLITCORE_SIMD "simd/avx2.h"
#include "rows/kernels/avx2_codes.h"
#include "rows/kernels/make_table.h"

namespace splitcore {

constinit const RowKernels kAvx2Rows = [] {
  RowKernels kernels = make_row_kernels();
  kernels.dequantize[kFloat8E4M3Row] = dequantize_e4m3;
  kernels.dequantize[kFloat4PairRow] = dequantize_rows<TabledE2M1Elements>;
  return kernels;
}();

}  // namespace splitcore
