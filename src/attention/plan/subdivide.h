#pragma once

#include <vector>

#include "attention/plan/line.h"

namespace splitcore {

// Returns further cuts inside one worker's share, in order, so that the share does not end in one
// long item.
//
// An idle thread can take over only items that have not been started. So a share that lies in one
// row block becomes items of a half, a quarter and two eighths: the small ones come last, when
// other threads are running out of work. A batch-invariant line is never subdivided. Otherwise a
// cut is left out if:
// - the item that it falls in is already small enough;
// - it would add more than 1/64 to the cost of an item; or
// - the share's further cuts would together add more than `spare_rows` rows of partial results.
std::vector<Cut> subdivide_share(const Line& line, Cut from, Cut to, int64_t spare_rows);

}  // namespace splitcore
