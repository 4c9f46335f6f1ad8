// The vector types and operations that the kernels are written in. A source file picks its
// instruction set by defining SPLITCORE_SIMD as that set's header before it includes any kernel.
//
// Code that is compiled with an instruction set's flags must live in an unnamed namespace, and must
// call no inline function from outside it, not even std::min. The linker keeps only one copy of
// such a function. It could keep the copy compiled with those flags, even for code that has to run
// on any CPU.
#pragma once

#ifndef SPLITCORE_SIMD
#define SPLITCORE_SIMD "simd/portable.h"
#endif

#include SPLITCORE_SIMD

namespace splitcore {
namespace {

// Loads the kLanes by kLanes floats at `from`, whose rows are `pitch` floats apart, as columns.
SPLITCORE_INLINE void load_transposed(const float* from, int pitch, Vec (&columns)[kLanes]) {
  SPLITCORE_UNROLL
  for (int i = 0; i < kLanes; ++i) columns[i] = load(from + i * pitch);
  transpose(columns);
}

}  // namespace
}  // namespace splitcore
