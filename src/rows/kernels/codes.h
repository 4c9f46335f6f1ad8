// The `Elements` types (see elements.h) for quantised encodings. Each reads one vector of codes as
// float32, and applies no scale or offset.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

struct Int8Elements {
  static constexpr int kBits = 8;
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    return __builtin_convertvector(load_int8(from), Vec);
  }
};

// The 8-bit floats are read by way of float16. `to_float16` takes codes that were extended to 16
// bits with their signs, and its results must be multiplied by kFloat16Factor.

// An E5M2 code is the top byte of a float16.
struct Float8E5M2Elements {
  static constexpr int kBits = 8;
  static constexpr float kFloat16Factor = 1;

  SPLITCORE_INLINE static auto to_float16(auto codes) { return codes << 8; }
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    return from_float16(to_float16(load_int8_as_16(from)));
  }
};

// An E4M3 code is shifted into a float16's fields. A float16's exponent has one more bit, and a
// bias that is 8 higher.
struct Float8E4M3Elements {
  static constexpr int kBits = 8;
  static constexpr float kFloat16Factor = 256;

  SPLITCORE_INLINE static auto to_float16(auto codes) {
    // The shift leaves a copy of the sign in the spare exponent bit. Adding 0x80 flips that bit
    // only for the NaN code, whose seven low bits are all ones. So the exclusive or sets it for
    // that code, which makes the float16 a NaN too, and clears it for the others.
    const auto shifted = codes << 7;
    return shifted ^ ((shifted + 0x80) & 0x4000);
  }
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    return from_float16(to_float16(load_int8_as_16(from))) * kFloat16Factor;
  }
};

// Int4Codes and Float4E2M1Codes decode a 4-bit code that lies in the top four bits of each lane.
struct Int4Codes {
  SPLITCORE_INLINE static Vec decode(BitsVec top) {
    return __builtin_convertvector(__builtin_bit_cast(IntVec, top) >> 28, Vec);
  }
};

struct Float4E2M1Codes {
  static constexpr float kMagnitudes[8] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  SPLITCORE_INLINE static Vec decode(BitsVec top) {
    return from_bits(bits_of(look_up(kMagnitudes, top >> 28)) | (top & 0x80000000));
  }
};

// One 4-bit code in each byte, in the low four bits.
template <class Codes>
struct SingleNibbleElements {
  static constexpr int kBits = 8;
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    return Codes::decode(load_bits8(from) << 28);
  }
};

// Two 4-bit codes in each byte, with the first in the low four bits.
template <class Codes>
struct PairedNibbleElements {
  static constexpr int kBits = 4;
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    uint32_t words[2] = {};
    __builtin_memcpy(words, from, kLanes / 2);
    BitsVec codes = BitsVec{} + words[0];
    if constexpr (kLanes > 8) codes = lane_indices() < 8 ? codes : BitsVec{} + words[1];
    return Codes::decode(codes << __builtin_bit_cast(BitsVec, 28 - 4 * (lane_indices() & 7)));
  }
};

// The scale of an MX block. The code is an exponent alone, and stands for 2^(code - 127).
struct Float8E8M0Elements {
  static constexpr int kBits = 8;
  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    const BitsVec code = load_bits8(from);
    // Setting the top mantissa bit turns code 0 into the subnormal 2^-127, and code 255 into NaN.
    const BitsVec extreme = __builtin_bit_cast(BitsVec, (code == 0) | (code == 255));
    return from_bits(code << 23 | (extreme & 0x400000));
  }
};

}  // namespace
}  // namespace splitcore
