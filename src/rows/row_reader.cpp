#include "rows/row_reader.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/codes.h"
#include "rows/encoding.h"

namespace splitcore {
namespace {

// Copies elements of kBytes bytes, which lie `stride` bytes apart, until `to` has `row_bytes`.
template <int kBytes>
void gather_row(const std::byte* from, int64_t stride, std::byte* to, int64_t row_bytes) {
  for (int64_t i = 0; i < row_bytes / kBytes; ++i) {
    std::memcpy(to + i * kBytes, from + i * stride, kBytes);
  }
}

}  // namespace

static_assert(Scaling::kBlockWidth == kMxBlock);

float read_scalar(const RowKernels& kernels, DType dtype, const std::byte* element) {
  if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(element);
  std::array<float, kMaxLanes> values;
  kernels.widen[encoding_of(dtype)]({element, 1, 1}, 0, values.data(), 0);
  return values[0];
}

RowReader::Factors::Factors(Arena& arena, const RowKernels& kernels, int most_rows, int most_width)
    : locator(arena, kernels, most_rows),
      values(arena.take<float>(std::max(
          (most_rows + kRowListSlack) * ceil_div(most_width, kMxBlock), most_width + kMaxLanes))) {}

RowReader::RowReader(Arena& arena, const RowKernels& kernels, int most_rows, int most_width)
    : kernels_(kernels),
      locator_(arena, kernels, most_rows),
      scales_(arena, kernels, most_rows, most_width),
      offsets_(arena, kernels, most_rows, most_width) {}

void RowReader::locate_factors(const SlotRuns& slots) {
  const RowArray& scale = *source_->scale;
  scales_.rows = source_->mx_axis == BlockAxis::kTokens
                     ? scales_.locator.locate_grouped(scale, slots, kMxBlock)
                     : scales_.locator.locate(scale, slots);
  if (source_->offset) offsets_.rows = offsets_.locator.locate(*source_->offset, slots);
}

void RowReader::gather(int64_t head, std::byte* to, int64_t pitch_bytes) const {
  const RowArray& data = source_->data;
  const int64_t bytes = traits(data.dtype).bytes;
  auto* gather_one = gather_row<4>;
  if (bytes < 4) gather_one = bytes == 2 ? gather_row<2> : gather_row<1>;
  const RowList rows = stored(head);
  for (int64_t row = 0; row < rows.count; ++row) {
    gather_one(rows.row(row), data.element_stride_bytes, to + row * pitch_bytes, data.row_bytes());
  }
}

void RowReader::read_codes(int64_t head, float* staged, int pitch) const {
  const RowArray& data = source_->data;
  kernels_.widen[encoding_of(data.dtype)](stored(head), data.element_stride_bytes, staged, pitch);
}

void RowReader::read_values(int64_t head, float* staged, int pitch) {
  const auto& [data, scale, offset, mx_axis] = *source_;
  if (!scale) {
    read_codes(head, staged, pitch);
    return;
  }
  const auto dequantize = kernels_.dequantize[encoding_of(data.dtype)];
  Scaling scaling{scales_.values, offset ? offsets_.values : nullptr, Scaling::kPerColumn};
  if (!source_->varies_by_column()) {
    convert_block_factors(*scale, scales_, head);
    if (offset) convert_block_factors(*offset, offsets_, head);
    scaling.blocks = static_cast<int>(scale->width);
    dequantize(stored(head), data.element_stride_bytes, scaling, staged, pitch);
    return;
  }

  // Neighbouring rows mostly have the same factors, which are converted once for each run of them.
  const auto have_same_factors = [this](int64_t row, int64_t other) {
    return scales_.rows.row(row) == scales_.rows.row(other) &&
           (!source_->offset || offsets_.rows.row(row) == offsets_.rows.row(other));
  };
  for (int64_t first = 0, end = 0; first < rows_.count; first = end) {
    while (end < rows_.count && have_same_factors(first, end)) ++end;
    convert_column_factors(*scale, scales_, head, first);
    if (offset) convert_column_factors(*offset, offsets_, head, first);
    dequantize(stored(head).slice(first, end - first), data.element_stride_bytes, scaling,
               staged + first * pitch, pitch);
  }
}

float* RowReader::read_scales(int64_t head) {
  convert_block_factors(*source_->scale, scales_, head);
  return scales_.values;
}

float* RowReader::read_column_scales(int64_t head, int64_t row) {
  convert_column_factors(*source_->scale, scales_, head, row);
  return scales_.values;
}

void RowReader::convert_block_factors(const RowArray& array, const Factors& factors,
                                      int64_t head) const {
  const RowList rows = factors.rows.shifted(head * array.head_stride_bytes);
  const int blocks = rows.width;
  float* const values = factors.values;
  const bool is_one_dense_run = rows.offsets_bytes == nullptr &&
                                rows.stride_bytes == array.row_bytes() &&
                                (blocks == 1 || array.has_dense_rows());
  if (is_one_dense_run) {
    kernels_.widen[encoding_of(array.dtype)]({rows.base, 1, rows.count * blocks},
                                             traits(array.dtype).bytes, values, 0);
  } else if (array.dtype == DType::kFloat8E8M0) {
    // The loop over blocks is the outer one, because a row has only a few.
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t at = block * array.element_stride_bytes;
      for (int64_t row = 0; row < rows.count; ++row) {
        values[row * blocks + block] = kE8M0Values[static_cast<uint8_t>(rows.row(row)[at])];
      }
    }
  } else {
    for (int64_t row = 0; row < rows.count; ++row) {
      values[row] = read_scalar(kernels_, array.dtype, rows.row(row));
    }
  }
}

void RowReader::convert_column_factors(const RowArray& array, const Factors& factors, int64_t head,
                                       int64_t row) const {
  // An array with one factor per row has an element stride of 0, which repeats that factor.
  kernels_.widen[encoding_of(array.dtype)](
      {factors.rows.row(row) + head * array.head_stride_bytes, 1, rows_.width},
      array.element_stride_bytes, factors.values, 0);
}

}  // namespace splitcore
