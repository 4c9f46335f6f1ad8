#define SPLITCORE_SIMD "simd/neon.h"
#include "split/kernels/short_rows.h"

namespace splitcore {

constinit const SplitKernels kNeonSplit = [] {
  SplitKernels kernels = make_split_kernels();
  kernels.copy_tile = copy_tile<compact_short_rows>;
  return kernels;
}();

}  // namespace splitcore
