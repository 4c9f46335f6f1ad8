#pragma once

#include <algorithm>

#include "core/integers.h"
#include "core/row_array.h"

namespace splitcore {

// An int32 or an int64.
SPLITCORE_HOST_DEVICE inline int64_t read_integer(DType dtype, const void* from) {
  return dtype == DType::kInt32 ? *static_cast<const int32_t*>(from)
                                : *static_cast<const int64_t*>(from);
}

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

  SPLITCORE_HOST_DEVICE int64_t page(int64_t sequence, int64_t index) const {
    return read_integer(ids.dtype, ids.row(sequence, 0, 0) + index * ids.element_stride_bytes);
  }

  // From a token to the end of its page. Both fit in 32 bits, where division is faster.
  SPLITCORE_HOST_DEVICE SlotRun run_from(int64_t sequence, int64_t token) const {
    const int64_t index = static_cast<uint32_t>(token) / static_cast<uint32_t>(page_slots);
    const int64_t slot = token - index * page_slots;
    return {page(sequence, index), slot, static_cast<int>(page_slots - slot)};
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
    while (!tokens.empty()) {
      SlotRun run = pages->run_from(sequence, tokens.begin);
      run.count = static_cast<int>(std::min<int64_t>(run.count, tokens.size()));
      visit(run);
      tokens.begin += run.count;
    }
  }
};

}  // namespace splitcore
