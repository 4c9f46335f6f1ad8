#include "attention/cpu/kv_cursor.h"

#include <utility>

namespace splitcore {

// Each array has room for one run for every key of a span, because a page may have only one slot.
KvCursor::KvCursor(Arena& arena, const Tiling& tiling)
    : runs_{arena.take<SlotRun>(tiling.most_keys_per_lookup()),
            arena.take<SlotRun>(tiling.most_keys_per_lookup())} {}

void KvCursor::start(const RunContext& run, const RowBlock& block, const KeySet& keys,
                     Order order) {
  call_ = &run.call;
  own_tokens_ = {call_->pages ? &*call_->pages : nullptr, block.sequence,
                 run.sequences[block.sequence].kv_start};
  keys_ = keys;
  kept_ = run.kept_for(block);
  order_ = order;
  heads_left_ = {block.first_head, block.first_head + block.heads};
  next_key_ = 0;
  next_ = look_up_next();
}

bool KvCursor::advance() {
  current_ = next_;
  if (current_.empty()) return false;
  next_ = look_up_next();
  return true;
}

KvSpan KvCursor::look_up_next() {
  const int64_t shared_keys = call_->shared_keys;
  Range keys = kept_.run_from(keys_, next_key_, order_.keys_per_lookup, shared_keys);
  if (keys.empty()) {
    heads_left_.begin += order_.heads_per_lookup;
    keys = kept_.run_from(keys_, 0, order_.keys_per_lookup, shared_keys);
  }
  if (keys.empty() || heads_left_.empty()) return {};
  next_key_ = keys.end;

  std::swap(runs_[0], runs_[1]);
  SlotRun* next_run = runs_[0];
  const auto add_run = [&next_run](SlotRun run) { *next_run++ = run; };
  const bool is_shared = keys.begin < shared_keys;
  if (is_shared) {
    TokenAddressing{}.for_each_run(keys, add_run);
  } else {
    own_tokens_.for_each_run({keys.begin - shared_keys, keys.end - shared_keys}, add_run);
  }
  return {.source = is_shared ? &*call_->shared : &call_->own,
          .heads = intersect(heads_left_, {0, heads_left_.begin + order_.heads_per_lookup}),
          .first_key = keys.begin,
          .slots = {runs_[0], static_cast<int>(keys.size())}};
}

}  // namespace splitcore
