#include "attention/cpu/item_prefetch.h"

#include "attention/cpu/driver.h"

namespace splitcore {

void ItemPrefetch::start(const RunContext& run, const Item& item, const KeySet& keys,
                         const Item* next, CutRule cut_rule) {
  keys_ = keys;
  next_strip_ = {};
  output_ = next_queries_ = std::nullopt;
  if (run.is_cascade()) return;  // Its rows come from many sequences.
  if (item.first_partial_row == Item::kWholeBlock) {
    output_ = {read_only(run.call.out), item.block.rectangle(run.call.group)};
  }
  if (next == nullptr || next->block.is_decode) return;
  next_queries_ = {run.call.q.data, next->block.rectangle(run.call.group)};
  cursor_.start(run, next->block, run.keys_of(*next, cut_rule), order_of_prefill(run, next->block));
  next_strip_ = cursor_.next();
}

void ItemPrefetch::add_rows(const RunContext& run, int64_t end_key, PrefetchList& list) {
  for (std::optional<Rows>* rows : {&output_, &next_queries_}) {
    if (!*rows) continue;
    auto& [array, rectangle, listed] = **rows;
    const int64_t due = rectangle.queries.size() * keys_.count_before(end_key) / keys_.size();
    const int64_t first_slot = run.index_of(rectangle.first()).slot;
    list.add_query_rows(array, rectangle.sequence, rectangle.heads,
                        {first_slot + listed, first_slot + due});
    listed = std::max(listed, due);
  }
}

}  // namespace splitcore
