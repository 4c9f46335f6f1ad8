// A software model that stands in for any instruction set's header in src/simd, with any number of
// lanes. It takes the common operations from portable.h, and computes the others lane by lane, as
// Intel's and Arm's manuals define them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "simd/portable.h"

namespace splitcore {
namespace {

inline void expect(bool holds) {
  if (!holds) std::abort();
}

inline Vec fraction_of(Vec x) {
  for (int i = 0; i < kLanes; ++i) {
    // The instruction rounds the difference down too, so it never reaches 1.
    const double exact = std::isinf(x[i]) ? 0 : double{x[i]} - std::floor(x[i]);
    x[i] = static_cast<float>(exact);
    if (x[i] > exact || x[i] == 1) x[i] = std::nextafter(x[i], 0.0F);
  }
  return x;
}

inline Vec times_power_of_two(Vec value, Vec exponent) {
  for (int i = 0; i < kLanes; ++i) {
    value[i] = static_cast<float>(value[i] * std::exp2(double{std::floor(exponent[i])}));
  }
  return value;
}

inline BitsVec load_four_times(const std::byte* from) {
  BitsVec words{};
  for (int i = 0; i < kLanes; ++i) words[i] = load_as<uint32_t>(from + i % (kLanes / 4) * 4);
  return words;
}

inline BitsVec look_up_bytes(SixteenBytes table, BitsVec indices) {
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof indices>>(indices);
  for (uint8_t& byte : bytes) {
    expect(byte < 16);
    byte = table[byte];
  }
  return std::bit_cast<BitsVec>(bytes);
}

inline TwoBits16Vec load_two_bits8_as_16(const std::byte* from) {
  return load_two_int8_as_16(from) & 0xFF;
}

inline TwoBits16Vec look_up_32_words(TwoBits16Vec table, TwoBits16Vec indices) {
  for (int i = 0; i < 2 * kLanes; ++i) indices[i] = table[indices[i] % (2 * kLanes)];
  return indices;
}

inline BitsVec look_up_128_bytes(BitsVec first_half, BitsVec second_half, BitsVec indices) {
  const BitsVec halves[2] = {first_half, second_half};
  const auto table = std::bit_cast<std::array<uint8_t, sizeof halves>>(halves);
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof indices>>(indices);
  for (uint8_t& byte : bytes) byte = table[byte % table.size()];
  return std::bit_cast<BitsVec>(bytes);
}

inline IntVec round_to_int32(Vec value) {
  IntVec rounded{};
  for (int i = 0; i < kLanes; ++i) {
    rounded[i] = std::abs(value[i]) < 0x1p31F ? static_cast<int>(std::rint(value[i])) : INT32_MIN;
  }
  return rounded;
}

inline int saturate(int value) { return std::clamp<int>(value, INT16_MIN, INT16_MAX); }

inline TwoBits16Vec round_to_int16(Vec low, Vec high) {
  const IntVec halves[2] = {round_to_int32(low), round_to_int32(high)};
  TwoBits16Vec values{};
  for (int i = 0; i < 2 * kLanes; ++i)
    values[i] = saturate(halves[i / kLanes][i % kLanes]) & 0xFFFF;
  return values;
}

inline SixteenBytes shuffle_bytes(SixteenBytes bytes, SixteenBytes from) {
  SixteenBytes result{};
  for (int i = 0; i < 16; ++i) result[i] = bytes[from[i]];
  return result;
}

inline void stream(std::byte* to, BitsVec value) {
  expect(reinterpret_cast<uintptr_t>(to) % sizeof value == 0);
  store_as(to, value);
}

inline void fence_streams() {}

// The dot product of the A elements in word a with the B elements in word b, modulo 2^32. With
// kSaturates, the sum of each pair of neighbouring products saturates at 16 bits.
template <class A, class B, bool kSaturates = false>
uint32_t word_dot(uint32_t a, uint32_t b) {
  const auto x = std::bit_cast<std::array<A, 4 / sizeof(A)>>(a);
  const auto y = std::bit_cast<std::array<B, 4 / sizeof(B)>>(b);
  uint32_t sum = 0;
  for (size_t i = 0; i < x.size(); i += 2) {
    const int64_t pair = int64_t{x[i]} * y[i] + int64_t{x[i + 1]} * y[i + 1];
    sum += kSaturates ? saturate(static_cast<int>(pair)) : pair;
  }
  return sum;
}

// The dot product of the two bfloat16 values in each word. Subnormals count as zero.
inline float bfloat16_dot(uint32_t a, uint32_t b) {
  const auto high = [](uint32_t word) {
    return (word & 0x7F800000) == 0 ? 0 : std::bit_cast<float>(word & 0xFFFF0000);
  };
  return high(a) * high(b) + high(a << 16) * high(b << 16);
}

template <class A, class B, bool kSaturates = false>
void add_dots(IntVec& sums, BitsVec a, BitsVec b) {
  for (int i = 0; i < kLanes; ++i) {
    sums[i] = static_cast<int32_t>(sums[i] + word_dot<A, B, kSaturates>(a[i], b[i]));
  }
}

constexpr auto add_int16_dots = add_dots<int16_t, int16_t>;
constexpr auto add_mixed_byte_dots = add_dots<int8_t, uint8_t, /*kSaturates=*/true>;
constexpr auto add_signed_byte_dots = add_dots<int8_t, int8_t>;
constexpr auto add_unsigned_byte_dots = add_dots<uint8_t, uint8_t>;

inline IntVec int16_dots(BitsVec a, BitsVec b) {
  IntVec dots{};
  add_int16_dots(dots, a, b);
  return dots;
}

inline void add_bfloat16_dots(Vec& sums, BitsVec a, BitsVec b) {
  for (int i = 0; i < kLanes; ++i) sums[i] += bfloat16_dot(a[i], b[i]);
}

// The AMX tile registers. As on a CPU, each thread has its own, and must configure them before use.
struct Tiles {
  static constexpr int kSide = 16;
  using Tile = uint32_t[kSide][kSide];

  bool configured;
  Tile registers[8];

  Tile& at(int index) {
    expect(configured);
    return registers[index];
  }
};
thread_local Tiles tiles;

inline void configure_tiles() noexcept { tiles = {true, {}}; }
inline void release_tiles() noexcept { tiles.configured = false; }

template <int kTile>
void zero_tile() {
  std::memset(tiles.at(kTile), 0, sizeof(Tiles::Tile));
}

template <int kTile>
void load_tile(const void* from, int64_t pitch_bytes) {
  for (int64_t row = 0; auto& words : tiles.at(kTile)) {
    std::memcpy(words, static_cast<const std::byte*>(from) + row++ * pitch_bytes, sizeof words);
  }
}

template <int kTile>
void store_tile(void* to, int64_t pitch_bytes) {
  for (int64_t row = 0; const auto& words : tiles.at(kTile)) {
    std::memcpy(static_cast<std::byte*>(to) + row++ * pitch_bytes, words, sizeof words);
  }
}

template <class Dot>
void add_tile_dots(Tiles::Tile& sums, const Tiles::Tile& a, const Tiles::Tile& b, const Dot& dot) {
  expect(&sums != &a && &sums != &b && &a != &b);
  for (int i = 0; i < Tiles::kSide; ++i) {
    for (int j = 0; j < Tiles::kSide; ++j) {
      auto sum = std::bit_cast<decltype(dot(0, 0))>(sums[i][j]);
      for (int k = 0; k < Tiles::kSide; ++k) sum += dot(a[i][k], b[k][j]);
      sums[i][j] = std::bit_cast<uint32_t>(sum);
    }
  }
}

template <int kSums, int kA, int kB>
void add_bfloat16_tiles() {
  add_tile_dots(tiles.at(kSums), tiles.at(kA), tiles.at(kB), bfloat16_dot);
}

template <int kSums, int kA, int kB, bool kSignedB>
void add_byte_tiles() {
  add_tile_dots(tiles.at(kSums), tiles.at(kA), tiles.at(kB),
                word_dot<int8_t, std::conditional_t<kSignedB, int8_t, uint8_t>>);
}

}  // namespace
}  // namespace splitcore
