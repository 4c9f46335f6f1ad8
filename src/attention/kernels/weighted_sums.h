// Weighted sums of rows, with which partial results are merged. `VectorKernels` in kernel_table.h
// gives each kernel's formula.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

inline void blend(float* sums, float own, const float* values, float weight, int count) noexcept {
  for (int i = 0; i < count; i += kLanes) {
    store(sums + i, multiply_add(load(values + i), splat(weight), load(sums + i) * own));
  }
}

// The next two are plain loops for the compiler to vectorise, because simd/ has no float64.
inline void add_to_doubles(double* sums, double own, const float* values, float factor,
                           double weight, int count) noexcept {
  for (int i = 0; i < count; ++i) sums[i] = sums[i] * own + (values[i] * factor) * weight;
}

inline void round_doubles(const double* sums, double factor, int count, float* values) noexcept {
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>(sums[i] * factor);
}

}  // namespace
}  // namespace splitcore
