#pragma once

#include <algorithm>

#include "core/integers.h"
#include "core/row_array.h"

namespace splitcore {

// Consecutive tokens that lie side by side in one entry of an array's first axis.
struct SlotRun {
  int64_t outer = 0;
  int64_t first_slot = 0;
  int count = 0;
};

// Rows are sequences and elements are page ids, int32 or int64.
struct PageTable {
  RowArray ids;
  int64_t page_slots = 1;

  int64_t page(int64_t sequence, int64_t index) const {
    const std::byte* const id = ids.row(sequence, 0, 0) + index * ids.element_stride_bytes;
    return ids.dtype == DType::kInt32 ? *reinterpret_cast<const int32_t*>(id)
                                      : *reinterpret_cast<const int64_t*>(id);
  }
};

// Where one sequence's tokens lie: in pages, or from `first_slot` in its own entry.
struct TokenAddressing {
  const PageTable* pages = nullptr;
  int64_t sequence = 0;
  int64_t first_slot = 0;

  template <class Visit>
  void for_each_run(Range tokens, const Visit& visit) const {
    if (tokens.empty()) return;
    if (pages == nullptr) {
      visit(SlotRun{sequence, first_slot + tokens.begin, static_cast<int>(tokens.size())});
      return;
    }
    int64_t index = tokens.begin / pages->page_slots;
    int64_t slot = tokens.begin % pages->page_slots;
    for (int64_t left = tokens.size(); left > 0; ++index, slot = 0) {
      const int64_t count = std::min(left, pages->page_slots - slot);
      visit(SlotRun{pages->page(sequence, index), slot, static_cast<int>(count)});
      left -= count;
    }
  }
};

}  // namespace splitcore
