#include "geometry/band.h"

namespace splitcore {
namespace {

// Holds any sum of a mask's 64-bit fields.
__extension__ using Wide = __int128;

// The sum of clamp(x, bounds.begin, bounds.end) over the x in `values`.
int64_t sum_clamped(Range values, Range bounds) {
  const Range inside = intersect(values, bounds);
  const int64_t below = intersect(values, {values.begin, bounds.begin}).size();
  const int64_t above = values.size() - below - inside.size();
  return below * bounds.begin + inside.size() * (inside.begin + inside.end - 1) / 2 +
         above * bounds.end;
}

}  // namespace

Band::Band(const Mask& mask, int64_t sequence, int64_t queries, int64_t keys)
    : queries_(queries), keys_{0, keys}, prefix_(value_for(mask.prefix, sequence)) {
  const Wide position = Wide{value_for(mask.offset, sequence)} +
                        (mask.align == Align::kBottomRight ? keys - queries : 0);
  position_ = static_cast<double>(position);
  const int64_t left = value_for(mask.left, sequence);
  const int64_t right = value_for(mask.right, sequence);
  // An edge further out than this is outside the keys for every query.
  const auto clip = [&](Wide edge) {
    return static_cast<int64_t>(std::clamp<Wide>(edge, -queries, keys));
  };
  begin_ = left == Mask::kUnbounded ? -queries : clip(position - left);
  end_ = right == Mask::kUnbounded ? keys : clip(position + right + 1);
  if (end_ <= begin_) begin_ = end_ = -queries;
}

int64_t Band::pairs_before(Range queries, int64_t key) const {
  const Range counted = intersect(keys_, {0, key});
  const int64_t prefix_pairs = queries.size() * intersect(counted, prefix()).size();
  const Range past_prefix = intersect(counted, {prefix_, key});
  if (past_prefix.empty()) return prefix_pairs;
  return prefix_pairs + sum_clamped({end_ + queries.begin, end_ + queries.end}, past_prefix) -
         sum_clamped({begin_ + queries.begin, begin_ + queries.end}, past_prefix);
}

}  // namespace splitcore
