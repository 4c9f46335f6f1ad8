// An array with any strides, seen as rows of bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "split/fused_axes.h"
#include "split/kernels/kernel_table.h"
#include "splitcore/split.h"

namespace splitcore {

class StridedMatrix {
 public:
  // The first `row_axes` axes count the rows, and the others make up each row.
  StridedMatrix(const RawView& view, int row_axes);

  bool has_contiguous_rows() const { return columns_.is_dense(element_bytes_); }
  bool is_contiguous() const {
    return has_contiguous_rows() && rows_.axes().size() == 1 &&
           pitch() == columns_.fastest().size * element_bytes_;
  }
  const std::byte* row(int64_t index) const { return data_ + rows_.offset_bytes(index); }
  int64_t pitch() const { return rows_.fastest().stride_bytes; }

  // Divides `rows` into runs whose rows lie `pitch()` apart, and calls visit(run) for each.
  template <class Visit>
  void for_each_run(Range rows, const Visit& visit) const {
    const int64_t size = rows_.fastest().size;
    for (int64_t first = rows.begin, end = 0; first < rows.end; first = end) {
      end = std::min(rows.end, first - first % size + size);
      visit(Range{first, end});
    }
  }

  // Copies a rectangle to dense rows that lie `to_pitch` bytes apart. `columns` counts bytes, and
  // must begin and end at whole elements.
  void gather(const SplitKernels& kernels, Range rows, Range columns, std::byte* to,
              int64_t to_pitch) const;

 private:
  void gather_run(const SplitKernels& kernels, const std::byte* from, CopyAxis rows, Range elements,
                  std::byte* to) const;

  const std::byte* data_;
  int64_t element_bytes_;
  FusedAxes rows_;
  FusedAxes columns_;
};

}  // namespace splitcore
