#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "attention/call/attention_call.h"
#include "attention/geometry/sequence.h"
#include "attention/plan/schedule.h"

namespace splitcore {

// All the work of a call: a main pass, and with a shared prefix perhaps a cascade pass before it.
//
// Sequences with few rows would each read the whole shared prefix for little arithmetic. So the
// cascade pass takes their queries through the prefix together, as if they were one sequence. In
// the main pass they then take only their own keys, and the two results are merged. There is no
// cascade pass with a block mask, under which each sequence reads its own part of the prefix.
struct Passes {
  std::vector<CascadeQuery> cascade_queries;  // Empty if there is no cascade pass.
  // Each sequence's `Sequence::cascade_start`. Empty if there is no cascade pass.
  std::vector<int64_t> cascade_starts;
  Schedule cascade;
  Schedule main;
  const BlockMask* blocks = nullptr;  // The workload's, which a run reads too.

  int64_t cascade_start(int64_t sequence) const {
    return cascade_queries.empty() ? kNotInCascade : cascade_starts[sequence];
  }
};

// One of the two passes.
struct Pass {
  bool is_cascade = false;
  int64_t shared_keys = 0;
  int64_t group = 1;

  // The keys that a row block takes in this pass. The plan's tiles are counted over these keys.
  KeySet keys_of(const RowBlock& block, const Sequence& sequence) const {
    if (is_cascade) return {{}, {0, shared_keys}};
    return sequence.main_band(shared_keys).coverage(block.queries(group)).by_any;
  }
};

using Scheduler = std::function<Schedule(const Workload&, const MachineModel&)>;

// Decides which sequences join the cascade pass, and schedules both passes. The first `shared_keys`
// keys of every band are the shared prefix.
Passes plan_passes(const Workload& workload, int64_t shared_keys, const MachineModel& model,
                   const Scheduler& schedule = make_schedule);

// Calls put(index, sequence) for each of the call's sequences, with its lengths in this run.
template <class Put>
void place_sequences(const AttentionCall& call, const Passes& passes, const Put& put) {
  int64_t earlier_queries = 0;
  int64_t earlier_keys = 0;
  for (int64_t index = 0; index < call.batch; ++index) {
    put(index, Sequence{call.band(index), earlier_queries + call.queries.start(index),
                        earlier_keys + call.keys.start(index), passes.cascade_start(index)});
    if (call.varlen) {
      earlier_queries += call.queries.length(index);
      earlier_keys += call.keys.length(index);
    }
  }
}

}  // namespace splitcore
