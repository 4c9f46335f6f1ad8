#include "rows/row_locator.h"

#include <algorithm>

namespace splitcore {

RowList RowLocator::list(const RowArray& array, const SlotRuns& slots) {
  int64_t* next = offsets_;
  slots.for_each([&](SlotRun run) {
    const int64_t first = array.offset_bytes(run.outer, 0, run.first_slot);
    if (run.count == 1) {
      *next = first;
    } else {
      kernels_.fill_progression(next, run.count, first, array.token_stride_bytes);
    }
    next += run.count;
  });
  return close_list(array, slots.count);
}

RowList RowLocator::locate_grouped(const RowArray& array, const SlotRuns& slots,
                                   int slots_per_row) {
  int64_t* next = offsets_;
  slots.for_each([&](SlotRun run) {
    const int64_t end = run.first_slot + run.count;
    for (int64_t slot = run.first_slot; slot < end;) {
      const int64_t row = slot / slots_per_row;
      const int64_t row_end = std::min((row + 1) * slots_per_row, end);
      next = std::fill_n(next, row_end - slot, array.offset_bytes(run.outer, 0, row));
      slot = row_end;
    }
  });
  return close_list(array, slots.count);
}

RowList RowLocator::close_list(const RowArray& array, int count) {
  std::fill_n(offsets_ + count, kRowListSlack, offsets_[0]);
  return {array.data, count, static_cast<int>(array.width), 0, offsets_};
}

}  // namespace splitcore
