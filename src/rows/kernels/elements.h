// Types that convert one vector of elements between an encoding and float32. The kernels take one
// as their template argument `Elements`. Each has:
//
//   kBits              The bits that one element takes in memory.
//   read(from)         Converts the kLanes consecutive elements at `from` to float32.
//   write(to, value)   The reverse, only for the encodings that an output can have.
//
// codes.h has the types for quantised encodings.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

// The bytes from the start of a dense row to `column`, which must be even for 4-bit elements.
template <class Elements>
SPLITCORE_INLINE int64_t bytes_before(int64_t column) {
  return Elements::kBits < 8 ? column >> 1 : column * (Elements::kBits / 8);
}

struct Float32Elements {
  static constexpr int kBits = 32;
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    return load(reinterpret_cast<const float*>(from));
  }
  SPLITCORE_INLINE static void write(std::byte* to, Vec value) { store_as(to, value); }
};

struct Float16Elements {
  static constexpr int kBits = 16;
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    return from_float16(load_as<Bits16Vec>(from));
  }
  SPLITCORE_INLINE static void write(std::byte* to, Vec value) { store_float16(to, value); }
};

struct BFloat16Elements {
  static constexpr int kBits = 16;
  SPLITCORE_INLINE static Vec read(const std::byte* from) { return load_bfloat16(from); }
  SPLITCORE_INLINE static void write(std::byte* to, Vec value) { store_bfloat16(to, value); }
};

// Reads a float64 bias. A finite value is clamped to float32's range, since only minus infinity
// may hide a key.
struct Float64Elements {
  static constexpr int kBits = 64;
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    Vec values{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto value = load_as<double>(from + lane * sizeof(double));
      const bool too_large = __builtin_fabs(value) > __FLT_MAX__ && __builtin_isinf(value) == 0;
      values[lane] = static_cast<float>(too_large ? __builtin_copysign(__FLT_MAX__, value) : value);
    }
    return values;
  }
};

// Reads a boolean mask as a bias: true is 0, and false is minus infinity.
struct BoolElements {
  static constexpr int kBits = 8;
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    return load_bits8(from) == 0 ? splat(-kInfinity) : Vec{};
  }
};

}  // namespace
}  // namespace splitcore
