#include "instructions.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace splitcore::model {
namespace {

template <class Operands>
Operands& operands_of(std::span<void* const, kLanes> lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

// The manual's `groupID` and `threadID_in_group`.
int group_of(int lane) { return lane >> 2; }
int place_in_group(int lane) { return lane % 4; }

struct Shuffle {
  uint32_t value;
  int source;
  uint32_t result;
};

void execute_shuffle(std::span<void* const, kLanes> lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& own = operands_of<Shuffle>(lanes, lane);
    own.result = operands_of<Shuffle>(lanes, own.source).value;
  }
}

struct MatrixLoad {
  uint32_t* to;
  const void* row;
};

// Lanes 8m to 8m + 7 give the addresses of the rows of matrix m. Each group of four lanes receives
// one row of that matrix in register m, or one column if it is transposed.
template <bool kTransposed>
void execute_load(std::span<void* const, kLanes> lanes) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t elements[8][8];
    unsigned banks = 0;
    for (int row = 0; row < 8; ++row) {
      const void* const address = operands_of<MatrixLoad>(lanes, 8 * matrix + row).row;
      std::memcpy(elements[row], address, sizeof elements[row]);
      banks |= 1U << (reinterpret_cast<uintptr_t>(address) / 16 % 8);
    }
    if (banks != 0xFF) fault("a matrix's rows share a bank");
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto element = [&](int index) -> uint32_t {
        const int along = 2 * place_in_group(lane) + index;
        return kTransposed ? elements[along][group_of(lane)] : elements[group_of(lane)][along];
      };
      operands_of<MatrixLoad>(lanes, lane).to[matrix] = element(1) << 16 | element(0);
    }
  }
}

struct Product {
  float* c;
  const uint32_t* a;
  const uint32_t* b;
};

// Element i of a fragment. Each register holds two, with the lower-numbered one in its low half.
template <bool kBFloat16>
float element_of(const uint32_t* registers, int i) {
  const uint32_t bits = registers[i / 2] >> 16 * (i % 2) & 0xFFFF;
  return kBFloat16 ? std::bit_cast<float>(bits << 16) : from_float16(bits);
}

// Follows the manual's section "Matrix Fragments for mma.m16n8k16 with floating point type". The
// manual does not specify the order or the rounding of the sums.
template <bool kBFloat16>
void execute_product(std::span<void* const, kLanes> lanes) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = operands_of<Product>(lanes, lane);
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (i >= 4 && i < 6) ? group_of(lane) : group_of(lane) + 8;
      const int column = place_in_group(lane) * 2 + (i & 1) + (i >= 4 ? 8 : 0);
      a[row][column] = element_of<kBFloat16>(own.a, i);
    }
    for (int i = 0; i < 4; ++i) {
      const int row = place_in_group(lane) * 2 + (i & 1) + (i >= 2 ? 8 : 0);
      b[row][group_of(lane)] = element_of<kBFloat16>(own.b, i);
    }
  }
  float product[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = i < 2 ? group_of(lane) : group_of(lane) + 8;
      operands_of<Product>(lanes, lane).c[i] += product[row][place_in_group(lane) * 2 + (i & 1)];
    }
  }
}

constexpr uint16_t kCanonicalNaN = 0x7FFF;

const std::array<float, 1 << 16> kFloat16Values = [] {
  std::array<float, 1 << 16> values{};
  for (int bits = 0; bits < 0x8000; ++bits) {
    const int exponent = bits >> 10;
    const int mantissa = bits & 0x3FF;
    values[bits] = exponent == 31  ? (mantissa == 0 ? INFINITY : NAN)
                   : exponent == 0 ? std::ldexp(static_cast<float>(mantissa), -24)
                                   : std::ldexp(static_cast<float>(1024 + mantissa), exponent - 25);
    values[bits | 0x8000] = -values[bits];
  }
  return values;
}();

}  // namespace

uint32_t shuffle(uint32_t value, int lane, Site site) {
  if (lane < 0 || lane >= kLanes) fault("a shuffle names no lane", site);
  Shuffle operands{value, lane, 0};
  meet_warp(execute_shuffle, &operands, site);
  return operands.result;
}

void load_matrices(uint32_t (&to)[4], const void* row, bool transposed, Site site) {
  if (!is_shared(row, 16) || reinterpret_cast<uintptr_t>(row) % 16 != 0) {
    fault("a matrix's row is not 16 aligned bytes of shared memory", site);
  }
  MatrixLoad operands{to, row};
  meet_warp(transposed ? execute_load<true> : execute_load<false>, &operands, site);
}

void multiply_add(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], bool is_bfloat16,
                  Site site) {
  Product operands{c, a, b};
  meet_warp(is_bfloat16 ? execute_product<true> : execute_product<false>, &operands, site);
}

uint16_t to_float16(float value) {
  if (std::isnan(value)) return kCanonicalNaN;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::abs(value);
  if (magnitude >= 65520) return sign | 0x7C00;
  // Rounds the magnitude to a whole number of units in the last place. A mantissa that rounds up
  // past its range carries into the exponent.
  const int exponent = magnitude < 0x1p-14F ? -14 : std::ilogb(magnitude);
  const auto units = static_cast<int>(std::rint(std::ldexp(magnitude, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + units);
}

uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return kCanonicalNaN;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float from_float16(uint16_t bits) { return kFloat16Values[bits]; }

}  // namespace splitcore::model
