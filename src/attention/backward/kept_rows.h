#pragma once

#include <vector>

#include "attention/backward/backward_plan.h"

namespace splitcore {

// The work that a block mask leaves to a key range's rows, for the planner. It keeps a running
// total for each row of blocks, so that the planner's search need not count the bits again.
class KeptRows {
 public:
  struct Work {
    double pairs = 0;  // Of a row and a key that it keeps.
    double rows = 0;   // Those that keep any key of the range.
  };

  // The workload must have a block mask. `queries` are those that the band shows the range to.
  KeptRows(const Workload& workload, const KeyRange& range, Range queries);

  // The work of the rows before this one, which is counted as in `RowBlock`.
  Work before(int64_t row) const;

 private:
  struct Total {
    int64_t row;
    Work before;
  };

  std::vector<Total> totals_;  // At the start of each row of blocks, and at the end of the last.
};

}  // namespace splitcore
