#pragma once

// Marks a function that the GPU's kernels call too. It may use no other part of the standard
// library than <cmath>.
#ifdef __CUDACC__
#define SPLITCORE_HOST_DEVICE __host__ __device__
#else
#define SPLITCORE_HOST_DEVICE
#endif
