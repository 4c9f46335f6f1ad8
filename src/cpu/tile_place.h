#pragma once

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
};

// As in "bshd", where one token's heads lie side by side.
bool heads_adjoin(const RowArray& array);

// Adds the place's keys and values to the list.
void list_memory(const TilePlace& place, PrefetchList& list);

}  // namespace splitcore
