// Types that turn 8-bit and 4-bit floats into bfloat16, which holds them exactly, by table look-ups
// on AVX-512. They take a wide chunk at a time: 64 codes, or two MX blocks. Each has:
//
//   kBits               The bits that one code takes in memory.
//   read(from, words)   Converts a wide chunk to two vectors of bfloat16. In both, the first half
//                       holds columns of the first MX block, and the second half those of the
//                       second.
//   column_at(place)    The column at that place of the two vectors laid end to end.
#pragma once

#include "attention/kernels/decode/chunk_order.h"
#include "rows/kernels/codes.h"

namespace splitcore {
namespace {

constexpr int kWideColumns = 2 * kChunkColumns;

// The bits of the bfloat16 that equals a small float without its sign.
template <int kMantissaBits, int kExponentBias>
constexpr uint16_t bfloat16_of(int code) {
  const int exponent = code >> kMantissaBits;
  const int mantissa = code % (1 << kMantissaBits) + (exponent > 0 ? 1 << kMantissaBits : 0);
  const uint32_t unit = (127 + larger(exponent, 1) - kExponentBias - kMantissaBits) << 23;
  return __builtin_bit_cast(uint32_t,
                            static_cast<float>(mantissa) * __builtin_bit_cast(float, unit)) >>
         16;
}

constexpr uint16_t kBFloat16Infinity = 0x7F80;
constexpr uint16_t kBFloat16NaN = 0x7FC0;

constexpr uint16_t bfloat16_of_e4m3(int code) {
  return code == 0x7F ? kBFloat16NaN : bfloat16_of<3, 7>(code);
}

constexpr uint16_t bfloat16_of_e5m2(int code) {
  if (code >= 0x7C) return code == 0x7C ? kBFloat16Infinity : kBFloat16NaN;
  return bfloat16_of<2, 15>(code);
}

// One table gives the low byte of each code's bfloat16, and another the high byte without the sign.
template <uint16_t (*kBFloat16Of)(int)>
struct TabledFloat8 {
  static constexpr int kBits = 8;

  static constexpr int column_at(int place) {
    return place % kChunkColumns / 8 * 16 + place / kChunkColumns * 8 + place % 8;
  }

  SPLITCORE_INLINE static void read(const std::byte* from, BitsVec (&words)[2]) {
    using Bytes = uint8_t __attribute__((vector_size(kWideColumns)));
    const auto codes = load_as<BitsVec>(from);
    const auto low = __builtin_bit_cast(Bytes, look_up_byte(0, codes));
    const auto high = __builtin_bit_cast(Bytes, look_up_byte(1, codes) | (codes & 0x80808080));
    constexpr auto kSource = [](int at) { return column_at(at / 2) + at % 2 * kWideColumns; };
    words[0] = __builtin_bit_cast(BitsVec, shuffle(low, high, kSource));
    words[1] = __builtin_bit_cast(
        BitsVec, shuffle(low, high, [](int at) { return decltype(kSource){}(at) + 8; }));
  }

 private:
  struct Tables {
    alignas(64) uint8_t bytes[2][128];
  };
  static constexpr Tables kTables = [] {
    Tables tables{};
    for (int code = 0; code < 128; ++code) {
      tables.bytes[0][code] = kBFloat16Of(code) & 0xFF;
      tables.bytes[1][code] = kBFloat16Of(code) >> 8;
    }
    return tables;
  }();

  SPLITCORE_INLINE static BitsVec look_up_byte(int index, BitsVec codes) {
    const uint8_t* const table = kTables.bytes[index];
    return look_up_128_bytes(load_as<BitsVec>(table), load_as<BitsVec>(table + 64), codes);
  }
};

using TabledE4M3 = TabledFloat8<bfloat16_of_e4m3>;
using TabledE5M2 = TabledFloat8<bfloat16_of_e5m2>;

// The look-up reads five bits of an index, and a code has four. So the table holds the 16 values
// twice.
struct TabledE2M1 {
  static constexpr int kBits = 4;

  static constexpr int column_at(int place) {
    return place % kChunkColumns * 2 + place / kChunkColumns;
  }

  SPLITCORE_INLINE static void read(const std::byte* from, BitsVec (&words)[2]) {
    const auto table = load_as<TwoBits16Vec>(kTable.words);
    const TwoBits16Vec pairs = load_two_bits8_as_16(from);
    words[0] = __builtin_bit_cast(BitsVec, look_up_32_words(table, pairs));
    words[1] = __builtin_bit_cast(BitsVec, look_up_32_words(table, pairs >> 4));
  }

 private:
  struct Table {
    alignas(64) uint16_t words[32];
  };
  static constexpr Table kTable = [] {
    Table table{};
    for (int code = 0; code < 32; ++code) {
      table.words[code] = bfloat16_of<1, 1>(code & 7) | (code & 8) << 12;
    }
    return table;
  }();
};

}  // namespace
}  // namespace splitcore
