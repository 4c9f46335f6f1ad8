#pragma once

#include <cstddef>

#include "core/stored_rows.h"
#include "rows/row_locator.h"

namespace splitcore {

// Reads one element of any float dtype, or one MX scale.
float read_scalar(const RowKernels& kernels, DType dtype, const std::byte* element);

// Reads rows of an operand as float32, whatever its strides, paging and format.
//
// `locate` finds the rows, with their scales and offsets. The other functions then read them, or
// the same rows of a later head: `head` counts from the head that was located.
class RowReader {
 public:
  RowReader(Arena& arena, const RowKernels& kernels, int most_rows, int most_width);

  // Finds head 0's rows in these slots. The reader borrows `source`.
  void locate(const StoredRows& source, const SlotRuns& slots) {
    source_ = &source;
    rows_ = locator_.locate(source.data, slots);
    if (source.scale) locate_factors(slots);
  }
  // Finds any `count` rows. Row i has the index `index_of(i)`.
  template <class IndexOf>
  void locate(const StoredRows& source, int count, const IndexOf& index_of) {
    source_ = &source;
    rows_ = locator_.locate(source.data, count, index_of);
    if (!source.scale) return;
    scales_.rows = scales_.locator.locate(*source.scale, count, [&](int row) {
      const RowIndex at = index_of(row);
      return RowIndex{at.outer, at.head, source.scale_token(at.slot)};
    });
    if (source.offset) offsets_.rows = offsets_.locator.locate(*source.offset, count, index_of);
  }

  // The rows as they are stored.
  RowList stored(int64_t head) const {
    return rows_.shifted(head * source_->data.head_stride_bytes);
  }
  // Copies the rows, in their own encoding, to dense rows that are `pitch_bytes` apart.
  void gather(int64_t head, std::byte* to, int64_t pitch_bytes) const;
  // Writes the rows' values to `staged`, as [rows][pitch], with zeros up to a whole vector.
  void read_values(int64_t head, float* staged, int pitch);
  // The same, but without applying the scales and offsets.
  void read_codes(int64_t head, float* staged, int pitch) const;
  // Returns the scales as float32 [row][block], for a source that has one scale for each row or for
  // each MX block of a row. Spare memory for kRowListSlack more rows follows them.
  float* read_scales(int64_t head);
  // Returns one row's scales as float32, one for each column, with zeros up to a whole vector.
  float* read_column_scales(int64_t head, int64_t row);

 private:
  // The scales or the offsets of the located rows.
  struct Factors {
    Factors(Arena& arena, const RowKernels& kernels, int most_rows, int most_width);

    RowLocator locator;
    RowList rows{};
    float* values;  // The same factors, converted to float32.
  };

  void locate_factors(const SlotRuns& slots);
  // Converts the factors of all rows, where a row has one factor or one for each MX block.
  void convert_block_factors(const RowArray& array, const Factors& factors, int64_t head) const;
  // Converts one row's factors, to one for each column.
  void convert_column_factors(const RowArray& array, const Factors& factors, int64_t head,
                              int64_t row) const;

  const RowKernels& kernels_;
  const StoredRows* source_ = nullptr;
  RowLocator locator_;
  RowList rows_{};
  Factors scales_;
  Factors offsets_;
};

}  // namespace splitcore
