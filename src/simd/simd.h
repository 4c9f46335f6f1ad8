// The vector vocabulary of the kernels. A source file picks its instruction set by defining
// SPLITCORE_SIMD before it includes any kernel.
//
// All that is compiled with an instruction set's flags lives in an unnamed namespace and calls
// nothing inline from outside it, not even std::min: the linker could keep that copy for code
// that runs on any CPU.
#pragma once

#ifndef SPLITCORE_SIMD
#define SPLITCORE_SIMD "simd/portable.h"
#endif

#include SPLITCORE_SIMD

namespace splitcore {
namespace {

// The columns of the square of floats at `from`.
SPLITCORE_INLINE void load_transposed(const float* from, int pitch, Vec (&columns)[kLanes]) {
  SPLITCORE_UNROLL
  for (int i = 0; i < kLanes; ++i) columns[i] = load(from + i * pitch);
  transpose(columns);
}

}  // namespace
}  // namespace splitcore
