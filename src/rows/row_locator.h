#pragma once

#include "core/pages.h"
#include "rows/kernel_table.h"
#include "runtime/arena.h"

namespace splitcore {

// Finds rows of an array, as a `RowList`. Rows in one run of slots get a stride. Others get a list
// of offsets, which the locator owns and overwrites at its next call.
class RowLocator {
 public:
  RowLocator(Arena& arena, const RowKernels& kernels, int most_rows)
      : kernels_(kernels), offsets_(arena.take<int64_t>(most_rows + kRowListSlack)) {}

  // Finds head 0's rows in these slots.
  RowList locate(const RowArray& array, const SlotRuns& slots) {
    const auto width = static_cast<int>(array.width);
    const bool is_constant = array.batch_stride_bytes == 0 && array.token_stride_bytes == 0;
    if (slots.is_one_run() || is_constant) {
      const SlotRun run = slots.front();
      return {array.row(run.outer, 0, run.first_slot), slots.count, width,
              array.token_stride_bytes};
    }
    return list(array, slots);
  }

  // The same for an array that has one row for every `slots_per_row` slots.
  RowList locate_grouped(const RowArray& array, const SlotRuns& slots, int slots_per_row);

  // Finds any `count` rows. Row i has the index `index_of(i)`.
  template <class IndexOf>
  RowList locate(const RowArray& array, int count, const IndexOf& index_of) {
    for (int row = 0; row < count; ++row) {
      const RowIndex at = index_of(row);
      offsets_[row] = array.offset_bytes(at.outer, at.head, at.slot);
    }
    return close_list(array, count);
  }

 private:
  RowList list(const RowArray& array, const SlotRuns& slots);
  // Appends the kRowListSlack spare entries to the first `count` offsets, and returns their list.
  RowList close_list(const RowArray& array, int count);

  const RowKernels& kernels_;
  int64_t* offsets_;
};

}  // namespace splitcore
