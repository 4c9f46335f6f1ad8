// Fills the table of attention kernels for AVX2 or AVX-512: the kernels that every instruction set
// has, plus integer ones for prefill with Compute::kInt8 and for decode over int8 caches.
#pragma once

#include "attention/kernels/decode_int8_panel.h"
#include "attention/kernels/dot_product/make_kernels.h"
#include "attention/kernels/make_table.h"

namespace splitcore {
namespace {

constexpr DotKernels kInt8Dots =
    make_mixed_int8<add_mixed_byte_dots, kByteDotsSaturate, add_int16_dots>();

constexpr AttentionKernels make_x86_attention_kernels() {
  AttentionKernels kernels = make_attention_kernels();
  kernels.int8 = &kInt8Dots;
  use_integer_decode(kernels);
  return kernels;
}

}  // namespace
}  // namespace splitcore
