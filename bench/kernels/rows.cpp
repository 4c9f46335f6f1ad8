// The kernels that convert rows to and from float32.
#include "harness.h"

namespace splitcore::bench {

void add_row_kernels(const InstructionSet& set) {
  constexpr int kRows = 32;
  constexpr int kWidth = 128;
  constexpr int kBlocks = kWidth / Scaling::kBlockWidth;
  const RowKernels& kernels = *set.rows;
  float* const staged = make_floats(size_t{kRows} * kWidth);
  const Scaling scaling{make_floats(kRows * kBlocks + kMaxLanes), nullptr, kBlocks};

  for (int index = 0; index < kEncodings; ++index) {
    const auto encoding = static_cast<Encoding>(index);
    const std::string name = name_of(encoding);
    const RowList rows = make_rows(encoding, kRows, kWidth);
    const int stride = element_stride(encoding);
    const Work work{.bytes = bytes_of(rows) + sizeof(float) * kRows * kWidth};
    if (const auto widen = kernels.widen[encoding]) {
      add(set, "rows/widen/" + name, work, [=] { widen(rows, stride, staged, kWidth); });
    }
    if (const auto dequantize = kernels.dequantize[encoding]) {
      add(set, "rows/dequantize/" + name, work,
          [=] { dequantize(rows, stride, scaling, staged, kWidth); });
    }
    if (const auto store = kernels.store[encoding]) {
      const float* const values = make_floats(kWidth);
      std::byte* const row = make_bytes(rows.stride_bytes);
      add(set, "rows/store/" + name, {.bytes = work.bytes / kRows},
          [=] { store(values, 1, kWidth, row, stride); });
    }
  }

  constexpr int kTerms = 128;
  auto* const terms =
      reinterpret_cast<int64_t*>(make_bytes((kTerms + kRowListSlack) * sizeof(int64_t)));
  add(set, "rows/fill_progression", {.bytes = kTerms * sizeof(int64_t)},
      [=, &kernels] { kernels.fill_progression(terms, kTerms, 0, 256); });
}

}  // namespace splitcore::bench
