#include "split/kernels/copy_pieces.h"

namespace splitcore {

constinit const SplitKernels kPortableSplit = make_split_kernels();

}  // namespace splitcore
