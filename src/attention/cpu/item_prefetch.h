#pragma once

#include "attention/cpu/prefetch_list.h"

namespace splitcore {

// What a thread reads and writes between one prefill item's arithmetic and the next one's: the
// item's rows of the output, and the next item's queries and first strip.
//
// Waiting for those would take a tenth of the time of a short sequence. So each strip of the item
// prefetches a part of the rows, and the last one also prefetches the next item's first strip.
class ItemPrefetch {
 public:
  ItemPrefetch(Arena& arena, const Tiling& tiling) : cursor_(arena, tiling) {}

  // `keys` are the item's keys in this run. `next` is the item that will probably follow, or null.
  void start(const RunContext& run, const Item& item, const KeySet& keys, const Item* next,
             CutRule cut_rule);

  // The next item's first strip. It is empty if there is no such item.
  const KvSpan& next_strip() const { return next_strip_; }

  // Adds to `list` the rows whose turn has come once the item's keys before `end_key` are done.
  void add_rows(const RunContext& run, int64_t end_key, PrefetchList& list);

 private:
  // Rows of q or of the output, and how many of their queries have been listed.
  struct Rows {
    RowArray array;
    RowRectangle rectangle;
    int64_t listed = 0;
  };

  KvCursor cursor_;
  KvSpan next_strip_;
  KeySet keys_;
  std::optional<Rows> output_;
  std::optional<Rows> next_queries_;
};

}  // namespace splitcore
