// Loops over groups of encodings, for filling kernel tables at compile time. Each calls
// visit(encoding, Elements{}), where Elements is the type that reads that encoding.
#pragma once

#include "rows/kernel_table.h"
#include "rows/kernels/codes.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

// The dtypes of q, k, v and the output.
template <class Visit>
constexpr void for_each_float(const Visit& visit) {
  visit(kFloat32Row, Float32Elements{});
  visit(kFloat16Row, Float16Elements{});
  visit(kBFloat16Row, BFloat16Elements{});
}

// The dtypes of a dense mask or a bias.
template <class Visit>
constexpr void for_each_mask_encoding(const Visit& visit) {
  for_each_float(visit);
  visit(kFloat64Row, Float64Elements{});
  visit(kBoolRow, BoolElements{});
}

// The codes that the decode kernels read in place when each token has one scale.
template <class Visit>
constexpr void for_each_per_token_code(const Visit& visit) {
  visit(kInt8Row, Int8Elements{});
  visit(kFloat8E4M3Row, Float8E4M3Elements{});
  visit(kFloat8E5M2Row, Float8E5M2Elements{});
  visit(kInt4PairRow, PairedNibbleElements<Int4Codes>{});
}

}  // namespace
}  // namespace splitcore
