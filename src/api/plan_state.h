#pragma once

#include "api/shared_work.h"
#include "splitcore/plan.h"

namespace splitcore {

inline Band band_of(const Problem& problem, int64_t sequence) {
  return {problem.mask, sequence, problem.q_lens[sequence],
          problem.shared_prefix_len + problem.kv_lens[sequence]};
}

inline std::vector<Band> bands_of(const Problem& problem) {
  std::vector<Band> bands(problem.q_lens.size());
  for (int64_t index = 0; index < std::ssize(bands); ++index)
    bands[index] = band_of(problem, index);
  return bands;
}

struct detail::PlanState : SharedWork {
  Problem problem;

  // `Plan::to_json`, less what holds only for a run on this machine.
  std::string shares_json() const;
};

}  // namespace splitcore
