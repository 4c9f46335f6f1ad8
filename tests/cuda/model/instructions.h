// Models of PTX's warp-wide instructions and conversions, written from their definitions in
// NVIDIA's PTX ISA manual.
#pragma once

#include <cstdint>

#include "threads.h"

namespace splitcore::model {

// shfl.sync.idx
uint32_t shuffle(uint32_t value, int lane, Site site);

// ldmatrix.sync.aligned.m8n8.x4.b16. A bank conflict counts as a fault.
void load_matrices(uint32_t (&to)[4], const void* row, bool transposed, Site site);

// mma.sync.aligned.m16n8k16.row.col.f32, with the registers in the manual's order.
void multiply_add(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], bool is_bfloat16,
                  Site site);

// cvt.rn
uint16_t to_float16(float value);
uint16_t to_bfloat16(float value);
float from_float16(uint16_t bits);

}  // namespace splitcore::model
