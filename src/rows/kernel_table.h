// The kernels that convert rows between their stored form and float32. Attention and the caches
// both use them. They never throw or allocate.
//
// This header is compiled with each instruction set's flags, so it must not define a function that
// the linker could see: see simd/simd.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace splitcore {

// The float32 lanes of the longest vector of any instruction set.
inline constexpr int kMaxLanes = 16;

// How a row's elements are stored. It indexes the kernel tables, which hold null for an encoding
// that a kernel does not take.
enum Encoding : uint8_t {
  kFloat32Row,
  kFloat16Row,
  kBFloat16Row,
  kFloat64Row,
  kBoolRow,
  kInt8Row,
  kFloat8E4M3Row,
  kFloat8E5M2Row,
  kFloat8E8M0Row,
  kInt4Row,
  kFloat4Row,
  kInt4PairRow,
  kFloat4PairRow,
  kEncodings,
};

// A list of offsets has this many valid entries after its last row, so that a kernel can take rows
// in whole groups. It ignores the results for those rows.
inline constexpr int kRowListSlack = kMaxLanes;

// Where `count` rows of `width` elements lie. Evenly spaced rows have a stride. Scattered rows,
// such as those of several small pages, have a list of offsets instead.
struct RowList {
  const std::byte* base;
  int count;
  int width;
  int64_t stride_bytes = 0;
  const int64_t* offsets_bytes = nullptr;  // From `base`. Null for evenly spaced rows.

  [[gnu::always_inline]] const std::byte* row(int64_t index) const {
    return base + (offsets_bytes != nullptr ? offsets_bytes[index] : index * stride_bytes);
  }

  // Rows [first, first + rows) of this list.
  [[gnu::always_inline]] RowList slice(int64_t first, int64_t rows) const {
    if (offsets_bytes == nullptr) return {row(first), static_cast<int>(rows), width, stride_bytes};
    return {base, static_cast<int>(rows), width, 0, offsets_bytes + first};
  }

  // The rows that lie `bytes` after these, such as another head's or their later columns.
  [[gnu::always_inline]] RowList shifted(int64_t bytes) const {
    return {base + bytes, count, width, stride_bytes, offsets_bytes};
  }
};

// The factors that turn codes into values: value = (code + offset) * scale.
struct Scaling {
  static constexpr int kPerColumn = 0;
  static constexpr int kBlockWidth = 32;

  const float* scale;
  const float* offset;  // Null, or laid out as the scales are.
  // With kPerColumn, the arrays are [width] and serve every row. Otherwise they are [row][blocks],
  // where a block is kBlockWidth columns, or the whole row if there is only one.
  int blocks;
};

// In these kernels, `stride` is the number of bytes from one element of a row to the next. `staged`
// is float32 [rows][pitch], and each of its rows is padded with zeros to a whole vector.
struct RowKernels {
  // Converts rows to float32. A boolean becomes a bias: 0 if true, and minus infinity if false.
  void (*widen[kEncodings])(const RowList& rows, int64_t stride, float* staged, int pitch);
  // Converts rows of codes to the values that they stand for.
  void (*dequantize[kEncodings])(const RowList& rows, int64_t stride, const Scaling& scaling,
                                 float* staged, int pitch);
  // Stores values * factor as one row. It may read `values` up to the next whole vector.
  void (*store[kEncodings])(const float* values, float factor, int width, std::byte* row,
                            int64_t stride);
  // Sets terms[i] = first + i * difference. It may write up to kRowListSlack terms too many.
  void (*fill_progression)(int64_t* terms, int count, int64_t first, int64_t difference);
};

extern const RowKernels kPortableRows;
extern const RowKernels kAvx2Rows;
extern const RowKernels kAvx512Rows;
extern const RowKernels kNeonRows;

}  // namespace splitcore
