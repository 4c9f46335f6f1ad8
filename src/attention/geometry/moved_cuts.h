#pragma once

#include "core/integers.h"

namespace splitcore {

// How a plan's cuts respond when a run's sequence is shorter than the planned one.
enum class CutRule : bool {
  // Cuts move in proportion, so every worker keeps its fraction of the row block.
  kProportional,
  // Cuts stay at their tiles, which batch invariance needs. Later items may be left empty.
  kFixed,
};

// The tiles that an item takes in a run. The plan gave it `planned` of its row block's
// `planned_count` tiles, and in this run the block has `count`. The items of a block still cover
// each of its tiles exactly once.
SPLITCORE_HOST_DEVICE constexpr Range tiles_in_run(Range planned, int64_t planned_count,
                                                   int64_t count, CutRule rule) {
  const auto move = [=](int64_t cut) {
    return rule == CutRule::kFixed || cut == 0 ? smaller(cut, count) : cut * count / planned_count;
  };
  return {move(planned.begin), planned.end == planned_count ? count : move(planned.end)};
}

}  // namespace splitcore
