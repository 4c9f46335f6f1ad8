#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "geometry/attention_call.h"
#include "geometry/sequence.h"
#include "plan/schedule.h"

namespace splitcore {

// A whole call's work. Sequences with few rows would each read a shared prefix for little
// arithmetic, so their queries are pooled and go through it together first, as one sequence.
// Each then takes only its own keys in the main pass.
struct Passes {
  std::vector<PooledQuery> pool;
  std::vector<int64_t> pool_starts;  // For each sequence, or empty if the pool is.
  Schedule pooled;
  Schedule main;

  int64_t pool_start(int64_t sequence) const {
    return pool.empty() ? kNotPooled : pool_starts[sequence];
  }
};

// One of the two passes.
struct Pass {
  bool is_pooled = false;
  int64_t shared_keys = 0;
  int64_t group = 1;

  // The keys whose tiles the item counts. The band and `pool_start` are its sequence's.
  KeySet keys_of(const Item& item, const Band& band, int64_t pool_start) const {
    if (is_pooled) return {{}, {0, shared_keys}};
    const KeySet visible = band.from_key(pool_start == kNotPooled ? 0 : shared_keys)
                               .coverage(item.block.queries(group))
                               .by_any;
    return item.keys ? visible.within(*item.keys) : visible;
  }
};

using Scheduler = std::function<Schedule(const Workload&, const MachineModel&)>;

// The first `shared_keys` of every band are the same keys.
Passes plan_passes(const Workload& workload, int64_t shared_keys, const MachineModel& model,
                   const Scheduler& schedule = make_schedule);

// Calls put(index, sequence) for each of the call's sequences.
template <class Put>
void place_sequences(const AttentionCall& call, const Passes& passes, const Put& put) {
  int64_t packed_queries = 0;
  int64_t packed_keys = 0;
  for (int64_t index = 0; index < call.batch; ++index) {
    put(index, Sequence{call.band(index), packed_queries + call.queries.start(index),
                        packed_keys + call.keys.start(index), passes.pool_start(index)});
    if (call.packed) {
      packed_queries += call.queries.length(index);
      packed_keys += call.keys.length(index);
    }
  }
}

}  // namespace splitcore
