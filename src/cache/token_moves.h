// Works out where each new token of a `write_kv` call goes.
#pragma once

#include <optional>
#include <vector>

#include "cache/convert.h"
#include "splitcore/kv_cache.h"

namespace splitcore {

// Checks the call's lengths, and its starts and pages or its slots. Returns a move for each run of
// slots that gets new tokens. `source` is the rows of k, and `target` is those of k's cache.
std::vector<TokenMove> list_moves(const KvCache& cache, const NewTokens& tokens,
                                  const RowArray& source, const RowArray& target);

// Finds a slot that two moves write, if there is one. It is the first slot of the returned run.
std::optional<SlotRun> find_repeated_slot(std::vector<TokenMove> moves);

}  // namespace splitcore
