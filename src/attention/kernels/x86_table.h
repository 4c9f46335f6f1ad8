// Fills the table of attention kernels for AVX2 or AVX-512: the kernels that every instruction set
// has, plus integer ones for prefill with Compute::kInt8 and for decode over quantised caches.
#pragma once

#include "attention/kernels/decode/integer_products.h"
#include "attention/kernels/dot_product/make_kernels.h"
#include "attention/kernels/make_table.h"

namespace splitcore {
namespace {

// The same as `add_int16_dots`, but without inline assembly. In the prefill loop, g++ 12 copies the
// sums around that assembly, which costs 6% of `dit128-int8` on Zen 3. The addition is unsigned,
// because the codes of a NaN may overflow it.
SPLITCORE_INLINE void add_prefill_int16_dots(IntVec& sums, BitsVec a, BitsVec b) {
  const auto dots = __builtin_bit_cast(BitsVec, int16_dots(a, b));
  sums = __builtin_bit_cast(IntVec, __builtin_bit_cast(BitsVec, sums) + dots);
}

constexpr DotKernels kInt8Dots =
    make_saturating_int8<add_mixed_byte_dots, add_prefill_int16_dots>();
constexpr DecodeTable kIntegerDecode = make_integer_decode<add_int16_dots>();

constexpr AttentionKernels make_x86_attention_kernels() {
  AttentionKernels kernels = make_attention_kernels();
  kernels.int8 = &kInt8Dots;
  kernels.integer_decode = &kIntegerDecode;
  return kernels;
}

}  // namespace
}  // namespace splitcore
