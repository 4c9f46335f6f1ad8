#pragma once

#include <cstdint>
#include <vector>

#include "plan/schedule.h"

namespace splitcore {

struct PooledQuery {
  int32_t sequence = 0;
  int32_t query = 0;
};

// A whole call's work. Sequences with few rows would each read a shared prefix for little
// arithmetic, so their queries are pooled and go through it together first, as one sequence.
// Each then takes only its own keys in the main pass.
struct Passes {
  static constexpr int64_t kNotPooled = -1;

  std::vector<PooledQuery> pool;
  std::vector<int64_t> pool_starts;  // For each sequence, or empty if the pool is.
  Schedule pooled;
  Schedule main;

  int64_t pool_start(int64_t sequence) const {
    return pool.empty() ? kNotPooled : pool_starts[sequence];
  }
};

// The first `shared_keys` of every band are the same keys.
Passes plan_passes(const Workload& workload, int64_t shared_keys, const MachineModel& model);

}  // namespace splitcore
