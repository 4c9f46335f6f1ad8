#include "attention/plan/passes.h"

#include <algorithm>

namespace splitcore {

Passes plan_passes(const Workload& workload, int64_t shared_keys, const MachineModel& model,
                   const Scheduler& schedule) {
  const auto joins_cascade = [&](const Band& band) {
    return band.queries() > 0 && band.queries() * workload.group <= model.block_rows / 2 &&
           band.coverage({0, band.queries()}).by_all.contains({0, shared_keys});
  };
  Passes passes;
  passes.blocks = workload.blocks;
  if (shared_keys == 0 || workload.batch_invariant || workload.blocks != nullptr ||
      std::ranges::count_if(workload.sequences, joins_cascade) < 2) {
    passes.main = schedule(workload, model);
    return passes;
  }

  std::vector<Band> bands(workload.sequences.begin(), workload.sequences.end());
  passes.cascade_starts.assign(bands.size(), kNotInCascade);
  for (int32_t sequence = 0; sequence < std::ssize(bands); ++sequence) {
    Band& band = bands[sequence];
    if (!joins_cascade(band)) continue;
    passes.cascade_starts[sequence] = std::ssize(passes.cascade_queries);
    for (int32_t query = 0; query < band.queries(); ++query)
      passes.cascade_queries.push_back({sequence, query});
    band = band.from_key(shared_keys);
  }
  const Band cascade_band(Mask{}, 0, std::ssize(passes.cascade_queries), shared_keys);
  passes.cascade = schedule({{&cascade_band, 1}, workload.kv_heads, workload.group}, model);
  passes.main = schedule({bands, workload.kv_heads, workload.group}, model);
  return passes;
}

}  // namespace splitcore
