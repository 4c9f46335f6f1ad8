#pragma once

// Marks a function that the GPU's kernels call too. Of the standard library, such a function may
// use only <cmath>.
#ifdef __CUDACC__
#define SPLITCORE_HOST_DEVICE __host__ __device__
#else
#define SPLITCORE_HOST_DEVICE
#endif
