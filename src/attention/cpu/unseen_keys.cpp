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

// Finds the seen keys by applying each panel's masks to scores of 0. It stops early once every key
// is known to be plainly seen.
SeenKeys find_seen(const RunContext& run, std::span<const Panel> panels, StripMask& mask,
                   float* scores, Range strip) {
  const auto is_shown = [](float score) { return score != kMinusInfinity; };
  const auto is_plain = [](float score) { return score > kHidingBias; };
  SeenKeys seen;
  for (const Panel& panel : panels) {
    const Range keys = panel.coverage.by_any.trim(strip);
    const Visibility visibility =
        keys.empty() ? Visibility::kEmpty : mask.classify(run, panel, keys);
    if (visibility == Visibility::kEmpty) continue;
    const int rows = panel.kernels->rows;
    std::fill_n(scores, keys.size() * rows, 0.0F);
    if (visibility == Visibility::kPartial) mask.apply(run, panel, keys, scores);
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const std::span column(scores + (key - keys.begin) * rows, panel.used_rows);
      if (std::ranges::any_of(column, is_shown)) seen.at_all[key - strip.begin] = true;
      if (std::ranges::any_of(column, is_plain)) seen.plainly[key - strip.begin] = true;
    }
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
  const auto [seen, plainly] =
      find_seen(run, scratch.panels.all(), scratch.mask, scratch.scores, keys.keys());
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
