#pragma once

#include <span>

#include "cpu/prefetch_list.h"
#include "geometry/attention_call.h"

namespace splitcore {

// Some keys of some neighbouring KV heads, all in the shared prefix or all a sequence's own.
struct TilePlace {
  const KvRows* source = nullptr;
  TokenAddressing addressing;
  Range tokens;  // In the source.
  Range keys;    // In the band.
  Range heads;

  // Parts of it, counted from its own first key or head.
  TilePlace some_keys(int64_t first, int64_t end) const {
    return {source, addressing, cut(tokens, first, end), cut(keys, first, end), heads};
  }
  TilePlace some_heads(int64_t first, int64_t end) const {
    return {source, addressing, tokens, keys, cut(heads, first, end)};
  }

 private:
  static Range cut(Range all, int64_t first, int64_t end) {
    return intersect(all, {all.begin + first, all.begin + end});
  }
};

// As in "bshd", where one token's heads lie side by side.
bool heads_adjoin(const RowArray& array);

// Adds the places' keys to the list, and then their values.
void list_memory(std::span<const TilePlace> places, PrefetchList& list);

}  // namespace splitcore
