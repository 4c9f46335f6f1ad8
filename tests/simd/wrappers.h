#pragma once

#include <cstddef>
#include <cstdint>

namespace splitcore::test {

// Each array holds three AMX tiles.
struct alignas(64) WrapperInputs {
  static constexpr int kWords = 3 * 256;
  uint32_t bits[kWords];
  float any_floats[kWords];  // Of every size, with ties, infinities and NaNs.
  // Small multiples of 1/4, whose sums of products are exact in any order.
  float exact_floats[kWords];
  uint32_t exact_bfloat16_pairs[kWords];
};

// Calls every function that one header offers, and records each result under its name.
using Record = void(const char* name, const void* result, size_t bytes);
using RunWrappers = void(const WrapperInputs& inputs, Record* record);

}  // namespace splitcore::test
