// Intel's AMX, which has eight tile registers. Here each AMX tile is 16 rows of 16 32-bit words,
// and the template arguments are register numbers.
//
// These functions are inline assembly because g++ 12's intrinsics do not declare that they read
// memory, so the compiler drops the stores that prepare their operands.
#pragma once

#include "simd/avx512.h"

namespace splitcore {
namespace {

// Sets the shape of all eight AMX tiles. A thread must call this before it uses any of them.
inline void configure_tiles() noexcept {
  struct alignas(64) Configuration {
    uint8_t palette = 1;
    uint8_t zeros[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
}

// Marks the AMX tiles as unused, so that a context switch need not save their 8 KiB.
inline void release_tiles() noexcept { asm volatile("tilerelease"); }

template <int kTile>
SPLITCORE_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
SPLITCORE_INLINE void load_tile(const void* from, int64_t pitch_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(pitch_bytes), "i"(kTile)
               : "memory");
}

template <int kTile>
SPLITCORE_INLINE void store_tile(void* to, int64_t pitch_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(pitch_bytes), "i"(kTile)
               : "memory");
}

// The two functions below multiply AMX tiles. For every k, they add to sums[i][j] the dot product
// of the elements in the words a[i][k] and b[k][j].

// Each word of a and b holds two bfloat16 values. The sums are float32.
template <int kSums, int kA, int kB>
SPLITCORE_INLINE void add_bfloat16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

// Each word holds four bytes, which are signed in a, and in b if kSignedB. The sums are int32.
template <int kSums, int kA, int kB, bool kSignedB>
SPLITCORE_INLINE void add_byte_tiles() {
  if constexpr (kSignedB) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  }
}

}  // namespace
}  // namespace splitcore
