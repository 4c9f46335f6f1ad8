#include "attention/call/mask_shape.h"

#include "attention/call/check_sequences.h"

namespace splitcore {

bool MaskShape::admits(const Dims& shape) const {
  const auto fits = [&](int place, int64_t wanted, bool allows_longer) {
    const int64_t size = trailing_size(shape, place);
    return size == 1 || size == wanted || (allows_longer && size > wanted);
  };
  return shape.rank() <= 4 && fits(4, batch, false) && fits(3, heads, false) &&
         fits(2, queries, may_be_longer) && fits(1, keys, may_be_longer);
}

MaskShape dense_mask_shape(const AttentionCall& call) {
  const bool by_position = !call.dense_mask_index().by_slot;
  // Lengths that are known only on the GPU count as 0, because the kernels check those.
  const auto needed = [&](const TokenSpans& spans) {
    if (!by_position) return spans.capacity;
    return spans.is_known_only_on_gpu() ? 0 : longest_length(spans, call.batch);
  };
  return {call.batch, call.q.data.heads, needed(call.queries), call.shared_keys + needed(call.keys),
          by_position};
}

}  // namespace splitcore
