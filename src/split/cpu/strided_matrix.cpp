#include "split/cpu/strided_matrix.h"

#include <utility>

namespace splitcore {
namespace {

// An innermost loop shorter than this is mostly overhead.
constexpr int64_t kShortLoop = 8;

void copy_plane(const SplitKernels& kernels, const std::byte* from, std::byte* to, CopyAxis outer,
                CopyAxis inner, int64_t run_bytes) {
  if (inner.count < kShortLoop && inner.count < outer.count) std::swap(outer, inner);
  kernels.copy_grid(from, to, outer, inner, run_bytes);
}

}  // namespace

StridedMatrix::StridedMatrix(const RawView& view, int row_axes)
    : data_(static_cast<const std::byte*>(view.data)),
      element_bytes_(view.element_bytes),
      rows_(view, {0, row_axes}),
      columns_(view, {row_axes, std::ssize(view.shape)}) {}

void StridedMatrix::gather(const SplitKernels& kernels, Range rows, Range columns, std::byte* to,
                           int64_t to_pitch) const {
  const Range elements{columns.begin / element_bytes_, columns.end / element_bytes_};
  for_each_run(rows, [&](Range run) {
    gather_run(kernels, row(run.begin), {run.size(), pitch(), to_pitch}, elements,
               to + (run.begin - rows.begin) * to_pitch);
  });
}

// A line is one pass along the fastest axis of the columns. Each step takes part of a line, or as
// many whole ones as are evenly spaced.
void StridedMatrix::gather_run(const SplitKernels& kernels, const std::byte* from, CopyAxis rows,
                               Range elements, std::byte* to) const {
  const auto [line_size, line_stride] = columns_.fastest();
  for (int64_t first = elements.begin; first < elements.end;) {
    const int64_t left = elements.end - first;
    const CopyAxis line{std::min(left, line_size - first % line_size), line_stride, element_bytes_};
    const int64_t line_bytes = line.count * element_bytes_;
    CopyAxis lines{1, 0, line_bytes};
    if (line.count == line_size && columns_.axes().size() > 1) {
      const auto [size, stride] = columns_.axes()[1];
      lines = {std::min(left / line_size, size - first / line_size % size), stride, line_bytes};
    }
    const std::byte* const source = from + columns_.offset_bytes(first);
    std::byte* const target = to + (first - elements.begin) * element_bytes_;
    if (line_stride == element_bytes_) {
      copy_plane(kernels, source, target, rows, lines, line_bytes);
    } else {
      const auto [few, many] =
          rows.count < lines.count ? std::pair(rows, lines) : std::pair(lines, rows);
      for (int64_t index = 0; index < few.count; ++index) {
        copy_plane(kernels, source + index * few.from_stride_bytes,
                   target + index * few.to_stride_bytes, many, line, element_bytes_);
      }
    }
    first += lines.count * line.count;
  }
}

}  // namespace splitcore
