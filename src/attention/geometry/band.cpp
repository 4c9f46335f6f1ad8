#include "attention/geometry/band.h"

namespace splitcore {
namespace {

// The sum of clamp(x, bounds.begin, bounds.end) over the x in `values`.
int64_t sum_clamped(Range values, Range bounds) {
  const Range inside = intersect(values, bounds);
  const int64_t below = intersect(values, {values.begin, bounds.begin}).size();
  const int64_t above = values.size() - below - inside.size();
  return below * bounds.begin + inside.size() * (inside.begin + inside.end - 1) / 2 +
         above * bounds.end;
}

}  // namespace

int64_t Band::pairs_before(Range queries, int64_t key) const {
  const Range counted = intersect(keys_, {0, key});
  // Every query sees all of the prefix. After the prefix, a query sees as many keys as lie between
  // its window's two edges, once both are clamped to the keys that are counted.
  const int64_t prefix_pairs = queries.size() * intersect(counted, prefix()).size();
  const Range past_prefix = intersect(counted, {prefix_, key});
  if (past_prefix.empty()) return prefix_pairs;
  return prefix_pairs + sum_clamped({end_ + queries.begin, end_ + queries.end}, past_prefix) -
         sum_clamped({begin_ + queries.begin, begin_ + queries.end}, past_prefix);
}

}  // namespace splitcore
