#include "rows/kernels/make_table.h"

namespace splitcore {

constinit const RowKernels kPortableRows = make_row_kernels();

}  // namespace splitcore
