#include "inspect/probe_kernels.h"

namespace splitcore {

constinit const ProbeKernels kPortableProbes{multiply_adds, read_streams};

}  // namespace splitcore
