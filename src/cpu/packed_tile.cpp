#include "cpu/packed_tile.h"

#include <utility>

namespace splitcore {
namespace {

// Packing a step costs about what it saves one panel (Zen 3, `dit128-int8`).
constexpr int kMinPanels = 2;

// Weights are rounded to bfloat16, which only a bfloat16 result hides.
bool is_all_bfloat16(const AttentionCall& call) {
  const auto holds = [](const KvRows& rows) {
    return rows.k.data.dtype == DType::kBFloat16 && rows.v.data.dtype == DType::kBFloat16;
  };
  return call.out.dtype == DType::kBFloat16 && call.q.data.dtype == DType::kBFloat16 &&
         holds(call.own) && (!call.shared || holds(*call.shared));
}

// Words hold at least two elements.
PackedStep take_step(Arena& arena, int rows, int row_elements, int mean_width) {
  return {arena.take<uint32_t>(int64_t{rows} * round_up(row_elements / 2, kMaxLanes)),
          arena.take<float>(rows), arena.take<float>(mean_width), 0, 0};
}

}  // namespace

const PackedKernels* PackedTile::kernels_for(const RunContext& run, const RowBlock& block) {
  if (block.narrow || block.rows < kMinPanels * run.tiling.model.panel_rows) return nullptr;
  if (run.call.compute == Compute::kInt8 && run.kernels.int8 != nullptr) return run.kernels.int8;
  return is_all_bfloat16(run.call) ? run.kernels.bfloat16 : nullptr;
}

PackedTile::PackedTile(Arena& arena, const Tiling& tiling)
    : keys_(take_step(arena, tiling.model.wide.keys + kMaxLanes,
                      tiling.padded(tiling.shape.qk_width), tiling.padded(tiling.shape.qk_width))),
      values_(take_step(arena, tiling.padded(tiling.shape.v_width), tiling.model.wide.keys, 0)) {}

Range PackedTile::align(Range keys) const {
  const int multiple = kernels_->key_multiple;
  return {keys.begin - (keys.begin - step_.begin) % multiple,
          std::min(step_.begin + round_up(keys.end - step_.begin, multiple), step_.end)};
}

void PackedTile::pack(KeyTile& keys, KeyTile& values) {
  if (std::exchange(is_packed_, true)) return;
  keys_.keys = values_.keys = static_cast<int>(step_.size());
  keys_.width = keys.width();
  values_.width = values.width();
  kernels_->pack_keys(keys.staged(), keys.pitch(), keys_);
  kernels_->pack_values(values.staged(), values.pitch(), values_);
}

void PackedTile::score(const Panel& panel, Range keys, const Lookahead& ahead,
                       float* scores) const {
  panel.packed_kernels->score(panel.packed_queries, panel.queries, keys_,
                              static_cast<int>(keys.begin - step_.begin),
                              static_cast<int>(keys.size()), ahead, scores);
}

void PackedTile::accumulate(Panel& panel, Range keys, const Lookahead& ahead,
                            const float* weights) const {
  panel.packed_kernels->accumulate(weights, values_, static_cast<int>(keys.begin - step_.begin),
                                   static_cast<int>(keys.size()), ahead, panel.softmax,
                                   panel.totals);
}

}  // namespace splitcore
