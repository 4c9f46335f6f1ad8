// Ascend's planner fills a core in stages: whole KV heads, then row blocks, then single tiles. A
// tile fits if the share's cost with that tile, less half the tile's own cost, is within the core's
// budget. That quantity rises with every tile, so this file finds the same last tile by bisection.
// The stages affect only where a share ends among row blocks that have no tiles.
#include "ascend/partition.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "ascend/line.h"

namespace splitcore::ascend {
namespace {

// Partitions one line for any number of cores, so that the counts can be compared.
class Trials {
 public:
  explicit Trials(const Line& line) : line_(line) {
    for (int64_t block = 0; block < line.end().block; ++block) {
      if (line.unit_count(block) > 0) filled_.push_back(block);
      tiles_ += line.unit_count(block);
    }
  }

  int64_t tiles() const { return tiles_; }

  // Partitions the line among at most `cores` cores, writes the cuts to `cuts`, and returns the
  // largest share's cost. Gives up and returns nothing as soon as a share costs more than `limit`.
  std::optional<int64_t> run(int64_t cores, int64_t limit, std::vector<Cut>& cuts) const {
    cuts.assign(1, Cut{});
    int64_t largest = 0;
    for (; cuts.back().block <= filled_.back(); --cores) {
      const Cut from = cuts.back();
      cuts.push_back(take(from, (line_.total_cost() - cost_before(from)) / cores));
      largest = std::max(largest, cost_before(cuts.back()) - cost_before(from));
      if (largest > limit) return std::nullopt;
    }
    return largest;
  }

 private:
  int64_t cost_before(Cut cut) const {
    return line_.cost_before(cut.block) + line_.cost_within_block(cut);
  }

  Cut after(Cut tile) const {
    return tile.unit + 1 < line_.unit_count(tile.block) ? Cut{tile.block, tile.unit + 1}
                                                        : Cut{tile.block + 1, 0};
  }

  // Returns the end of the share that starts at `from`. The share holds all the tiles that fit in
  // `budget`, and at least one.
  Cut take(Cut from, int64_t budget) const {
    const int64_t limit = cost_before(from) + budget;
    const auto fits = [&](Cut tile) {
      const int64_t end = cost_before(after(tile));
      return end - (end - cost_before(tile)) / 2 <= limit;
    };
    const auto first_block = std::ranges::lower_bound(filled_, from.block);
    const Cut first = std::max(from, Cut{*first_block, 0});
    if (!fits(first)) return after(first);

    const auto block = std::partition_point(first_block, filled_.end(), [&](int64_t index) {
      return fits({index, line_.unit_count(index) - 1});
    });
    if (block == filled_.end()) return line_.end();
    const int64_t unit = partition_point({0, line_.unit_count(*block)}, [&](int64_t index) {
      return fits({*block, index});
    });
    // A share always extends over KV heads that have no tiles. It extends over the empty blocks at
    // the start of the next head only if the share's cost is within the budget.
    if (unit == 0 && line_.cost_before(*block) > limit) {
      const int64_t head_start = blocks_of_head(line_, *block).begin;
      if (head_start > block[-1]) return {head_start, 0};
    }
    return {*block, unit};
  }

  const Line& line_;
  std::vector<int64_t> filled_;  // The blocks that have tiles.
  int64_t tiles_ = 0;
};

}  // namespace

std::vector<Cut> ascend_partition(const Line& line, int cores) {
  const Trials trials(line);
  if (trials.tiles() == 0) return {Cut{}, line.end()};
  const int64_t most = std::min<int64_t>(cores, trials.tiles());
  // The fewest cores that Ascend tries is the square root of the tile count, rounded in float32.
  const float root = std::sqrt(static_cast<float>(trials.tiles()) + 0.25F) + 0.5F;
  const int64_t fewest = std::min(most, static_cast<int64_t>(root));

  // Trying the most cores first sets a low limit early, so most later trials give up at their first
  // core. The fewest cores win a tie.
  std::vector<Cut> best;
  std::vector<Cut> trial;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t count = most; count >= fewest; --count) {
    if (const std::optional<int64_t> largest = trials.run(count, least, trial)) {
      least = *largest;
      best.swap(trial);
    }
  }
  return best;
}

}  // namespace splitcore::ascend
