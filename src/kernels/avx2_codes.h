// Small floats 32 at a time: byte shuffles look up the two halves of each one's bfloat16.
#pragma once

#include <immintrin.h>

#include "kernels/codes.h"

namespace splitcore {
namespace {

using Bytes = uint8_t __attribute__((vector_size(32)));

struct ByteTable {
  uint8_t entries[16];

  // An index with its top bit set gives 0.
  SPLITCORE_INLINE Bytes operator[](Bytes index) const {
    const __m256i table = _mm256_broadcastsi128_si256(load_as<__m128i>(entries));
    return __builtin_bit_cast(Bytes,
                              _mm256_shuffle_epi8(table, __builtin_bit_cast(__m256i, index)));
  }
};

// The high and low bytes of bits(i), for each i below 16.
struct BFloat16Table {
  ByteTable high{};
  ByteTable low{};

  template <class Bits>
  explicit constexpr BFloat16Table(const Bits& bits) {
    for (int i = 0; i < 16; ++i) {
      high.entries[i] = bits(i) >> 8;
      low.entries[i] = bits(i) & 0xFF;
    }
  }
};

constexpr int bfloat16_bits(float value) {
  return __builtin_bit_cast(int32_t, value) >> 16 & 0xFFFF;
}

// Each half of the register supplies that half of every vector, four bytes to each.
SPLITCORE_INLINE void join_bytes(Bytes high, Bytes low, Vec (&values)[4]) {
  const auto h = __builtin_bit_cast(__m256i, high);
  const auto l = __builtin_bit_cast(__m256i, low);
  const __m256i words[2] = {_mm256_unpacklo_epi8(l, h), _mm256_unpackhi_epi8(l, h)};
  SPLITCORE_UNROLL
  for (int i = 0; i < 2; ++i) {
    values[2 * i] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(__m256i{}, words[i]));
    values[2 * i + 1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(__m256i{}, words[i]));
  }
}

struct Avx2E4M3Elements : Float8E4M3Elements {
  static constexpr int as_if_normal(int code) {
    return (code & 0x80) << 8 | ((code & 0x7F) + (120 << 3)) << 4;
  }

  SPLITCORE_INLINE static void read_block(const std::byte* from, Vec (&values)[4]) {
    static constexpr BFloat16Table kByTopNibble([](int top) { return as_if_normal(top << 4); });
    // By magnitude + 1: what to flip for NaN, which wraps to 0, and for the 8 subnormals.
    static constexpr BFloat16Table kCorrection([](int index) {
      if (index == 0) return as_if_normal(0x7F) ^ 0x7FC0;
      if (index > 8) return 0;
      return as_if_normal(index - 1) ^ bfloat16_bits(static_cast<float>(index - 1) / 512);
    });
    const auto codes = __builtin_bit_cast(
        Bytes, _mm256_permutevar8x32_epi32(load_as<__m256i>(from),
                                           _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7)));
    const auto words = __builtin_bit_cast(TwoBits16Vec, codes);
    const Bytes top = __builtin_bit_cast(Bytes, words >> 4) & 0x0F;
    const Bytes low = __builtin_bit_cast(Bytes, words << 4) & 0xF0;
    const Bytes unusual = ((codes + 1) & 0x7F) + 0x70;
    join_bytes(kByTopNibble.high[top] ^ kCorrection.high[unusual], low ^ kCorrection.low[unusual],
               values);
  }
};

struct Avx2E2M1Elements : PairedNibbleElements<Float4E2M1Codes> {
  SPLITCORE_INLINE static void read_block(const std::byte* from, Vec (&values)[4]) {
    static constexpr BFloat16Table kValues([](int code) {
      return (code & 8) << 12 | bfloat16_bits(Float4E2M1Codes::kMagnitudes[code & 7]);
    });
    // One byte to each 16-bit lane, in the order that join_bytes wants; then its two codes apart.
    const __m256i spread = _mm256_setr_epi16(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15) |
                           _mm256_set1_epi16(-0x100);
    const auto bytes = __builtin_bit_cast(
        TwoBits16Vec,
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(from)), spread));
    const auto codes = __builtin_bit_cast(Bytes, (bytes | bytes << 4) & 0x0F0F);
    join_bytes(kValues.high[codes], kValues.low[codes], values);
  }
};

}  // namespace
}  // namespace splitcore
