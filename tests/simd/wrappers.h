#pragma once

#include <cstddef>
#include <cstdint>

namespace splitcore::test {

// Random operands for the functions of src/simd. Each array is as large as three AMX tiles.
struct alignas(64) WrapperInputs {
  static constexpr int kWords = 3 * 256;
  uint32_t bits[kWords];
  float any_floats[kWords];  // Large and small, with rounding ties, infinities and NaNs.
  // Small multiples of 1/4, whose sums of products are exact in any order.
  float exact_floats[kWords];
  uint32_t exact_bfloat16_pairs[kWords];
};

// Receives the result of one function, under that function's name.
using Record = void(const char* name, const void* result, size_t bytes);
// Calls every function that one header of src/simd offers, and records each result.
using RunWrappers = void(const WrapperInputs& inputs, Record* record);

}  // namespace splitcore::test
