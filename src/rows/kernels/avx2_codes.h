// Faster AVX2 conversions of E4M3 and E2M1 codes, which work on a block of 32 codes at a time.
#pragma once

#include <immintrin.h>

#include "rows/kernels/codes.h"
#include "rows/kernels/dequantize.h"

namespace splitcore {
namespace {

using Bytes = uint8_t __attribute__((vector_size(32)));

// Reads E4M3 codes by shifting them into a float32's fields, with no correction of the exponent's
// bias. The result is the code's value divided by kShortfall.
struct ShiftedE4M3Elements {
  static constexpr int kBits = 8;
  static constexpr float kShortfall = 0x1p120F;

  // Assumes that no code is NaN.
  SPLITCORE_INLINE static Vec read_finite(const std::byte* from) {
    return from_bits((__builtin_bit_cast(BitsVec, load_int8(from)) << 20) & 0x87F00000);
  }

  SPLITCORE_INLINE static Vec read(const std::byte* from) {
    return (load_bits8(from) & 0x7F) == 0x7F ? splat(__builtin_nanf("")) : read_finite(from);
  }

  SPLITCORE_INLINE static void read_block(const std::byte* from, Vec (&values)[4]) {
    const auto is_nan = __builtin_bit_cast(__m256i, (load_as<Bytes>(from) | 0x80) == 0xFF);
    if (__builtin_expect(_mm256_movemask_epi8(is_nan) != 0, false)) {
      SPLITCORE_UNROLL
      for (int i = 0; i < 4; ++i) values[i] = read(from + i * kLanes);
    } else {
      SPLITCORE_UNROLL
      for (int i = 0; i < 4; ++i) values[i] = read_finite(from + i * kLanes);
    }
  }
};

// Computes the same as dequantize_rows<Float8E4M3Elements>. Where it can, it multiplies the scales
// by kShortfall and reads the codes with ShiftedE4M3Elements. That needs scales that stay finite,
// and no offsets.
//
// The shift turns subnormal codes into subnormal floats, which Intel's cores multiply slowly. So
// the shift is used only if the scales are per column, or if each row has several. Those scales
// make subnormal codes rare.
inline void dequantize_e4m3(const RowList& rows, int64_t stride, const Scaling& scaling,
                            float* staged, int pitch) noexcept {
  constexpr int kMostScales = 1024;
  const int count =
      scaling.blocks == Scaling::kPerColumn ? rows.width : rows.count * scaling.blocks;
  if (scaling.blocks != 1 && scaling.offset == nullptr && count <= kMostScales) {
    float scales[kMostScales];
    for (int i = 0; i < count; i += kLanes) {
      const Vec scale = lane_indices() + i < count ? load(scaling.scale + i) : Vec{};
      store(scales + i, scale * ShiftedE4M3Elements::kShortfall);
    }
    if (all_finite(scales, count)) {
      dequantize_rows<ShiftedE4M3Elements>(rows, stride, {scales, nullptr, scaling.blocks}, staged,
                                           pitch);
      return;
    }
  }
  dequantize_rows<Float8E4M3Elements>(rows, stride, scaling, staged, pitch);
}

// Reads paired E2M1 codes by table look-up. Every E2M1 value is exact in bfloat16, so two byte
// shuffles find the top two bytes of its float32, and the other two are zero.
struct TabledE2M1Elements : PairedNibbleElements<Float4E2M1Codes> {
  struct Table {
    uint8_t bytes[16];
  };

  // Returns byte `index` of the float32 value of each of the 16 codes.
  static constexpr Table table_of(int index) {
    Table table{};
    for (int code = 0; code < 16; ++code) {
      const float size = Float4E2M1Codes::kMagnitudes[code % 8];
      table.bytes[code] = __builtin_bit_cast(uint32_t, code < 8 ? size : -size) >> 8 * index & 0xFF;
    }
    return table;
  }

  SPLITCORE_INLINE static __m256i pick_bytes(const void* sixteen_bytes, __m256i indices) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(sixteen_bytes)),
                               indices);
  }

  SPLITCORE_INLINE static void read_block(const std::byte* from, Vec (&values)[4]) {
    static constexpr Table kLow = table_of(2);
    static constexpr Table kHigh = table_of(3);
    // This shuffle puts each byte of two codes in its own 16-bit lane. It orders them so that the
    // unpack instructions below, which work within 128-bit halves, leave the values in order.
    const __m256i spread = _mm256_setr_epi16(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15) |
                           _mm256_set1_epi16(-0x100);
    const auto pairs = __builtin_bit_cast(TwoBits16Vec, pick_bytes(from, spread));
    const auto codes = __builtin_bit_cast(__m256i, (pairs | pairs << 4) & 0x0F0F);
    const __m256i low = pick_bytes(&kLow, codes);
    const __m256i high = pick_bytes(&kHigh, codes);
    const __m256i words[2] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
    SPLITCORE_UNROLL
    for (int i = 0; i < 2; ++i) {
      values[2 * i] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(__m256i{}, words[i]));
      values[2 * i + 1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(__m256i{}, words[i]));
    }
  }
};

}  // namespace
}  // namespace splitcore
