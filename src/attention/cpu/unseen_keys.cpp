#include "attention/cpu/unseen_keys.h"

#include <algorithm>
#include <array>
#include <bitset>

#include "core/stated_limits.h"

namespace splitcore {
namespace {

// Bit i stands for key i of the strip.
using StripKeys = std::bitset<kMaxStripKeys>;

// Models hide a key by giving it a bias of this or less. BERT uses this very figure.
constexpr float kHidingBias = -10000;

// The keys of a strip that at least one row of the block sees.
struct SeenKeys {
  StripKeys at_all;   // Seen with any bias but minus infinity.
  StripKeys plainly;  // Seen with a bias above `kHidingBias`.
};

// Adds those of `keys` that a panel sees, by applying its masks to scores of 0.
void add_seen(const RunContext& run, const Panel& panel, Range keys, DriverScratch& scratch,
              SeenKeys& seen) {
  const Visibility visibility = scratch.mask.classify(run, panel, keys);
  if (visibility == Visibility::kEmpty) return;
  const int64_t first = keys.begin - scratch.keys.keys().begin;
  if (visibility == Visibility::kFull) {
    const StripKeys all = ~StripKeys{} >> (kMaxStripKeys - keys.size()) << first;
    seen.at_all |= all;
    seen.plainly |= all;
    return;
  }
  const auto is_shown = [](float score) { return score != kMinusInfinity; };
  const auto is_plain = [](float score) { return score > kHidingBias; };
  const int rows = panel.kernels->rows;
  std::fill_n(scratch.scores, keys.size() * rows, 0.0F);
  scratch.mask.apply(run, panel, keys, scratch.scores);
  for (int64_t key = 0; key < keys.size(); ++key) {
    const std::span column(scratch.scores + key * rows, panel.used_rows);
    if (std::ranges::any_of(column, is_shown)) seen.at_all[first + key] = true;
    if (std::ranges::any_of(column, is_plain)) seen.plainly[first + key] = true;
  }
}

// Finds the seen keys of the current strip. It stops early once all are known to be plainly seen.
SeenKeys find_seen(const RunContext& run, DriverScratch& scratch) {
  const Range strip = scratch.keys.keys();
  SeenKeys seen;
  for (const Panel& panel : scratch.panels.all()) {
    panel.kept.for_each_run(panel.coverage.by_any.trim(strip),
                            [&](Range keys) { add_seen(run, panel, keys, scratch, seen); });
    if (static_cast<int64_t>(seen.plainly.count()) == strip.size()) break;
  }
  return seen;
}

// Copies `row` over the staged rows of the keys that are not seen.
void overwrite_unseen(const StripKeys& seen, const float* row, int width, OperandStrip& strip) {
  for (int64_t key = 0; key < strip.keys().size(); ++key) {
    if (!seen[key]) std::copy_n(row, width, strip.staged() + key * strip.pitch());
  }
}

}  // namespace

bool may_have_unseen_keys(const RunContext& run) {
  return run.call.keep || run.call.bias || run.call.tree || run.blocks.exists() || run.is_cascade();
}

StripProducts blank_unseen_keys(const RunContext& run, DriverScratch& scratch) {
  OperandStrip& keys = scratch.keys;
  OperandStrip& values = scratch.values;
  const int64_t count = keys.keys().size();
  const auto [seen, plainly] = find_seen(run, scratch);
  if (seen.none()) return StripProducts::kNone;
  if (plainly.any() && plainly != seen) return StripProducts::kFloats;
  if (static_cast<int64_t>(seen.count()) == count) return StripProducts::kDots;

  std::array<float, kMaxWidth> row{};
  overwrite_unseen(seen, row.data(), run.tiling.padded(values.width()), values);
  const int width = run.tiling.padded(keys.width());
  const float weight = 1 / static_cast<float>(seen.count());
  for (int64_t key = 0; key < count; ++key) {
    if (!seen[key]) continue;
    run.kernels.vectors.blend(row.data(), 1, keys.staged() + key * keys.pitch(), weight, width);
  }
  overwrite_unseen(seen, row.data(), width, keys);
  return StripProducts::kDots;
}

}  // namespace splitcore
