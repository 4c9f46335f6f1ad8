#include "split/cpu/strided_matrix.h"

#include <utility>

namespace splitcore {
namespace {

// An innermost loop shorter than this is mostly overhead.
constexpr int64_t kShortLoop = 8;

// Calls `copy_grid`, and swaps the two loops if the inner one would be too short.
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

// Copies `elements` of each of some evenly spaced rows. A fiber is the elements of a row that
// differ only in the fastest column axis. Each iteration copies some of one fiber, or as many whole
// fibers as are evenly spaced.
void StridedMatrix::gather_run(const SplitKernels& kernels, const std::byte* from, CopyAxis rows,
                               Range elements, std::byte* to) const {
  const auto [fiber_size, fiber_stride] = columns_.fastest();
  for (int64_t first = elements.begin; first < elements.end;) {
    const int64_t left = elements.end - first;
    const CopyAxis fiber{std::min(left, fiber_size - first % fiber_size), fiber_stride,
                         element_bytes_};
    const int64_t fiber_bytes = fiber.count * element_bytes_;
    CopyAxis fibers{1, 0, fiber_bytes};
    if (fiber.count == fiber_size && columns_.axes().size() > 1) {
      const auto [size, stride] = columns_.axes()[1];
      fibers = {std::min(left / fiber_size, size - first / fiber_size % size), stride, fiber_bytes};
    }
    const std::byte* const source = from + columns_.offset_bytes(first);
    std::byte* const target = to + (first - elements.begin) * element_bytes_;
    if (fiber_stride == element_bytes_) {
      copy_plane(kernels, source, target, rows, fibers, fiber_bytes);
    } else {
      const auto [few, many] =
          rows.count < fibers.count ? std::pair(rows, fibers) : std::pair(fibers, rows);
      for (int64_t index = 0; index < few.count; ++index) {
        copy_plane(kernels, source + index * few.from_stride_bytes,
                   target + index * few.to_stride_bytes, many, fiber, element_bytes_);
      }
    }
    first += fibers.count * fiber.count;
  }
}

}  // namespace splitcore
