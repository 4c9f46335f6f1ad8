#pragma once

#include <cstddef>
#include <cstdint>

namespace splitcore {

// One instruction set's loops for measuring the machine's peak arithmetic rate and memory
// bandwidth. The benchmarks compare our kernels with those peaks.
struct ProbeKernels {
  // Runs independent multiply-adds on registers. Returns the floating-point operations done.
  double (*multiply_adds)(int64_t rounds);
  // Reads the memory once.
  void (*read)(const std::byte* memory, size_t bytes);
};

extern const ProbeKernels kPortableProbes;
extern const ProbeKernels kAvx2Probes;
extern const ProbeKernels kAvx512Probes;
extern const ProbeKernels kNeonProbes;

// An extension's loop for measuring the peak rate of its bfloat16 dot product.
struct DotProbe {
  // Runs independent dot products on registers. Returns the floating-point operations done.
  double (*bfloat16_dots)(int64_t rounds);
};

extern const DotProbe kAvx512BFloat16Probe;
extern const DotProbe kNeonBFloat16Probe;

}  // namespace splitcore
