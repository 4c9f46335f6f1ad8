// Fills a table of row kernels for the instruction set of the file that includes this one.
#pragma once

#include "rows/kernels/convert.h"
#include "rows/kernels/dequantize.h"
#include "rows/kernels/encodings.h"

namespace splitcore {
namespace {

// Sets terms[i] = first + i * difference. It writes whole vectors, so it may go past `count`.
inline void fill_progression(int64_t* terms, int count, int64_t first,
                             int64_t difference) noexcept {
  // The terms are unsigned, because the spare ones after the last may overflow.
  using Terms = uint64_t __attribute__((vector_size(sizeof(Vec))));
  constexpr int kTerms = sizeof(Terms) / sizeof(uint64_t);
  const auto stride = static_cast<uint64_t>(difference);
  Terms next{};
  SPLITCORE_UNROLL
  for (int i = 0; i < kTerms; ++i) next[i] = first + i * stride;
  for (int i = 0; i < count; i += kTerms, next += kTerms * stride) store_as(terms + i, next);
}

constexpr RowKernels make_row_kernels() {
  RowKernels kernels{};
  for_each_mask_encoding([&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.widen[encoding] = widen_rows<Elements>;
  });
  kernels.widen[kFloat8E8M0Row] = widen_rows<Float8E8M0Elements>;
  for_each_float([&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.store[encoding] = store_row<Elements>;
  });
  const auto add_code = [&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.widen[encoding] = widen_rows<Elements>;
    kernels.dequantize[encoding] = dequantize_rows<Elements>;
  };
  for_each_per_token_code(add_code);
  add_code(kFloat4PairRow, PairedNibbleElements<Float4E2M1Codes>{});
  add_code(kFloat4Row, SingleNibbleElements<Float4E2M1Codes>{});
  add_code(kInt4Row, SingleNibbleElements<Int4Codes>{});
  kernels.fill_progression = fill_progression;
  return kernels;
}

}  // namespace
}  // namespace splitcore
