// Fills the table of attention kernels for AVX2 or AVX-512: the kernels that every instruction set
// has, plus integer ones for prefill with Compute::kInt8 and for decode over quantised caches.
#pragma once

#include "attention/kernels/decode/integer_products.h"
#include "attention/kernels/dot_product/make_kernels.h"
#include "attention/kernels/make_table.h"

namespace splitcore {
namespace {

constexpr DotKernels kInt8Dots = make_saturating_int8<add_mixed_byte_dots, add_int16_dots>();
constexpr DecodeTable kIntegerDecode = make_integer_decode<add_int16_dots>();

constexpr AttentionKernels make_x86_attention_kernels() {
  AttentionKernels kernels = make_attention_kernels();
  kernels.int8 = &kInt8Dots;
  kernels.integer_decode = &kIntegerDecode;
  return kernels;
}

}  // namespace
}  // namespace splitcore
