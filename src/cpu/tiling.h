#pragma once

#include <algorithm>

#include "cpu/cost_terms.h"
#include "kernels/kernel_table.h"
#include "plan/head_shape.h"
#include "plan/machine_model.h"
#include "runtime/cache_sizes.h"

namespace splitcore {

// How one instruction set runs one head shape: block sizes and their costs.
struct Tiling {
  // The most steps whose results are added up in float32. Equal terms, the worst case, then have a
  // relative error of a few millionths.
  static constexpr int kSegmentSteps = 256;

  Tiling(const KernelTable& kernels, HeadShape shape, int workers,
         const CacheSizes& caches = cache_sizes(), const CostTerms& costs = {});

  // The keys that are found in memory at once. Nothing is prefetched meanwhile, so decode gains a
  // little from taking two tiles together (Zen 3, `decode`).
  int place_keys(bool narrow) const { return narrow ? 2 * model.narrow.keys : model.wide.keys; }
  int most_place_keys() const { return std::max(place_keys(false), place_keys(true)); }
  // They go through the kernels in steps of this many.
  // `tiles` counts all those of the row block.
  int step_keys(bool narrow, int64_t tiles) const {
    if (!narrow) return model.wide.keys;
    // Small steps pay only by keeping V in L1 for several rows, or a long stream's prefetches near.
    const bool whole = tiles == 1 && shape.group == 1;
    return whole ? std::min(model.narrow.keys, most_step_keys()) : narrow_step_keys;
  }
  int most_step_keys() const { return std::max(narrow_step_keys, model.wide.keys); }
  // The tiles that hold at most `kSegmentSteps` steps.
  int segment_tiles(bool narrow) const {
    return narrow ? kSegmentSteps * narrow_step_keys / model.narrow.keys : kSegmentSteps;
  }
  // A width in whole vectors.
  int padded(int width) const;
  // Floats between staged rows: an odd number of cache lines, so that a column spreads over L1.
  static int pitch(int width);

  const KernelTable* kernels;
  HeadShape shape;
  int narrow_step_keys;
  MachineModel model;
};

}  // namespace splitcore
