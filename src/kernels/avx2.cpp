#define SPLITCORE_SIMD "kernels/simd/avx2.h"
#include "kernels/avx2_codes.h"
#include "kernels/avx2_split.h"
#include "kernels/make_table.h"
#include "kernels/narrow_int8.h"

namespace splitcore {
namespace {

template <int kRows>
constexpr void use_integer_products(PanelKernels& kernels) {
  kernels.pack_int8_queries = Int8Panel<kRows>::pack_queries;
  kernels.score[kInt8Row] = Int8Panel<kRows>::score;
  kernels.accumulate[kInt8Row] = Int8Panel<kRows>::accumulate;
}

constexpr KernelTable make_avx2_table() {
  // Figures from `prefill` and decode sweeps on Zen 3.
  KernelTable table = make_table("avx2", /*narrow_rows=*/16, /*multiply_add_ns=*/0.022);
  use_integer_products<1>(table.narrow[0]);
  use_integer_products<2>(table.narrow[1]);
  use_integer_products<4>(table.narrow[2]);
  table.rows.dequantize[kFloat8E4M3Row] = dequantize_e4m3;
  table.rows.dequantize[kFloat4PairRow] = dequantize_rows<TabledE2M1Elements>;
  use_avx2_split(table.split);
  return table;
}

}  // namespace

constinit const KernelTable kAvx2Kernels = make_avx2_table();

}  // namespace splitcore
