// AMX: eight registers, each a tile of 16 rows of 16 words. This is assembly because g++ 12's
// intrinsics do not say that they read memory, and it then drops the stores that feed them.
#pragma once

#include "simd/avx512.h"

namespace splitcore {
namespace {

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

// Spares the kernel 8 KiB of state at each switch of tasks.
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

// sums[i][j] gains the dot products of the elements of a[i][k] and b[k][j], for every k.

template <int kSums, int kA, int kB>
SPLITCORE_INLINE void add_bfloat16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

// a's bytes are signed.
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
