#include "cpu/unseen_keys.h"

#include <algorithm>
#include <array>
#include <bitset>

#include "core/stated_limits.h"

namespace splitcore {
namespace {

// Bit i stands for key i of the step.
using StepKeys = std::bitset<kMaxStepKeys>;

// The mildest bias with which models hide a key. It is BERT's figure.
constexpr float kHidingBias = -10000;

struct SeenKeys {
  StepKeys at_all;   // By some row, with any finite bias.
  StepKeys plainly;  // By some row, with a bias above `kHidingBias`.
};

// Applies each panel's masks to scores of 0, until every key is known to be plainly seen.
SeenKeys find_seen(const RunContext& run, std::span<const Panel> panels, TileMask& mask,
                   float* scores, Range step) {
  const auto is_shown = [](float score) { return score != kMinusInfinity; };
  const auto is_plain = [](float score) { return score > kHidingBias; };
  SeenKeys seen;
  for (const Panel& panel : panels) {
    const Range keys = panel.coverage.by_any.trim(step);
    const TileClass tile_class = keys.empty() ? TileClass::kEmpty : mask.classify(run, panel, keys);
    if (tile_class == TileClass::kEmpty) continue;
    const int rows = panel.kernels->rows;
    std::fill_n(scores, keys.size() * rows, 0.0F);
    if (tile_class == TileClass::kPartial) mask.apply(run, panel, keys, scores);
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const std::span column(scores + (key - keys.begin) * rows, panel.used_rows);
      if (std::ranges::any_of(column, is_shown)) seen.at_all[key - step.begin] = true;
      if (std::ranges::any_of(column, is_plain)) seen.plainly[key - step.begin] = true;
    }
    if (static_cast<int64_t>(seen.plainly.count()) == step.size()) break;
  }
  return seen;
}

// Copies `row` over the staged rows of the keys that are not seen.
void overwrite_unseen(const StepKeys& seen, const float* row, int width, KeyTile& tile) {
  for (int64_t key = 0; key < tile.keys().size(); ++key) {
    if (!seen[key]) std::copy_n(row, width, tile.staged() + key * tile.pitch());
  }
}

}  // namespace

bool may_have_unseen_keys(const RunContext& run) {
  return run.call.keep || run.call.bias || run.call.tree || !run.pool.empty();
}

StepProducts blank_unseen_keys(const RunContext& run, std::span<const Panel> panels, TileMask& mask,
                               float* scores, KeyTile& keys, KeyTile& values) {
  const int64_t count = keys.keys().size();
  const auto [seen, plainly] = find_seen(run, panels, mask, scores, keys.keys());
  if (seen.none()) return StepProducts::kNone;
  if (plainly.any() && plainly != seen) return StepProducts::kFloats;
  if (static_cast<int64_t>(seen.count()) == count) return StepProducts::kIntegers;

  std::array<float, kMaxWidth> row{};
  overwrite_unseen(seen, row.data(), run.tiling.padded(values.width()), values);
  const int width = run.tiling.padded(keys.width());
  const float share = 1 / static_cast<float>(seen.count());
  for (int64_t key = 0; key < count; ++key) {
    if (!seen[key]) continue;
    run.kernels.rows.blend(row.data(), 1, keys.staged() + key * keys.pitch(), share, width);
  }
  overwrite_unseen(seen, row.data(), width, keys);
  return StepProducts::kIntegers;
}

}  // namespace splitcore
