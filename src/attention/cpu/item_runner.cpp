#include "attention/cpu/item_runner.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "attention/cpu/decode_driver.h"
#include "attention/cpu/output.h"
#include "attention/cpu/prefill_driver.h"

namespace splitcore {
namespace {

// The result of a panel's row `index`, whose accumulator is `sums`.
RowResult result_of(const PanelSoftmax& softmax, int index, float* sums) {
  RowState state{{softmax.max[index], softmax.sum[index]}, softmax.residue[index]};
  const float factor = state.normaliser();
  // In a `RowState`, the greatest score has a weight of 1.
  if (const float log2_top = softmax.log2_top_weight[index]; log2_top != 0) {
    const float to_unit_top = std::exp2(-log2_top);
    state.sum *= to_unit_top;
    state.residue *= to_unit_top;
  }
  return {state, sums, factor};
}

}  // namespace

ItemRunner::MergedRows::MergedRows(Arena& arena, int count, int width)
    : rows(arena.take<MergedRow>(count)), sums(arena.take<double>(int64_t{count} * width)) {}

ItemRunner::ItemRunner(Arena& arena, const Tiling& tiling, int merged_rows)
    : scratch_(arena, tiling),
      repair_(arena, tiling),
      dot_strip_(arena, tiling),
      item_prefetch_(arena, tiling),
      token_blocks_(arena, tiling),
      width_(tiling.padded(tiling.shape.v_width)),
      part_rows_(arena, merged_rows, width_),
      block_rows_(arena, merged_rows, width_),
      merged_values_(arena.take<float>(width_)) {}

int ItemRunner::rows_to_merge(const Tiling& tiling, const Item& item) {
  // In a run with shorter sequences, an item may have two more tiles than planned: one because its
  // moved cuts are rounded, and one if it reaches across the gap between the mask's prefix and its
  // window.
  const int64_t most_tiles = item.tiles.size() + 2;
  const int shortest_strip = tiling.strip_keys(item.block, /*page_slots=*/1);
  const bool merges = item.parts || most_tiles > tiling.segment_tiles(item.block, shortest_strip);
  return merges ? item.block.total_rows() : 0;
}

// Leaves the result over `keys` in the panels. Returns true if that took a repair pass.
bool ItemRunner::accumulate_segment(const Job& job, const KeySet& keys) {
  const auto needs_repair = [&] {
    const std::span<const float> sums = scratch_.panels.accumulators();
    return !job.stop.stopped() &&
           !job.run.kernels.vectors.all_finite(sums.data(), std::ssize(sums));
  };
  job.driver.accumulate(keys, job.stop);
  if (!needs_repair()) return false;

  const int rows = job.item.block.total_rows();
  repair_.start(rows);
  job.driver.accumulate(keys, job.stop, repair_);
  if (needs_repair() && repair_.start_again_for_overflow(job.run, scratch_.panels, rows)) {
    job.driver.accumulate(keys, job.stop, repair_);
  }
  return true;
}

template <class Take>
void ItemRunner::attend_segment(const Job& job, Range tiles, const Take& take) {
  const bool repaired = accumulate_segment(job, job.keys.in_tiles(tiles, job.tile_keys));
  if (job.stop.stopped()) return;
  BlockPanels& panels = scratch_.panels;
  for (const Panel& panel : panels.all()) {
    float* sums = panels.unpack(job.run, panel);
    for (int index = 0; index < panel.used_rows; ++index, sums += panels.pitch()) {
      RowResult result = result_of(panel.softmax, index, sums);
      const int row = panel.first_block_row + index;
      if (repaired) repair_.restore(row, result);
      take(row, panel.rows[index], result);
    }
  }
}

template <class Attend, class Take>
void ItemRunner::merge_pieces(const Job& job, const MergedRows& merged, const Attend& attend_pieces,
                              const Take& take) {
  const RowBlock& block = job.item.block;
  for (int64_t row = 0; row < block.total_rows(); ++row) {
    std::construct_at(merged.rows + row, job.run.kernels.vectors, merged.sums + row * width_,
                      width_);
  }
  attend_pieces(
      [&](int row, QueryRow /*place*/, const RowResult& piece) { merged.rows[row].add(piece); });
  if (job.stop.stopped()) return;  // A merge of only some pieces would look like a result.
  for (int row = 0; row < block.total_rows(); ++row) {
    RowResult result = merged.rows[row].result(merged_values_);
    take(row, job.run.row_of(block, row), result);
  }
}

template <class Take>
void ItemRunner::attend_part(const Job& job, Range tiles, const Take& take) {
  const RowBlock& block = job.item.block;
  const int64_t segment_tiles =
      job.run.tiling.segment_tiles(block, usual_strip_keys(job.run, block));
  if (tiles.size() <= segment_tiles) {
    attend_segment(job, tiles, take);
    return;
  }
  const auto attend_segments = [&](const auto& add) {
    const KeptKeys kept = job.run.kept_for(block);
    for (int64_t first = tiles.begin; first < tiles.end; first += segment_tiles) {
      const Range segment = intersect({first, first + segment_tiles}, tiles);
      if (kept.keeps_any(job.keys.in_tiles(segment, job.tile_keys))) {
        attend_segment(job, segment, add);
      }
    }
  };
  merge_pieces(job, part_rows_, attend_segments, take);
}

void ItemRunner::attend_item(const Job& job) {
  const Item& item = job.item;
  const Range tiles{0, job.keys.tile_count(job.tile_keys)};
  const auto deliver = [&](int row, QueryRow place, RowResult& result) {
    if (item.first_partial_row == Item::kWholeBlock) {
      finish_row(job.run, place, result);
    } else {
      job.run.parts.put(job.run.row_kernels, item.first_partial_row + row, result);
    }
  };
  if (!item.parts) {
    attend_part(job, tiles, deliver);
    return;
  }
  const FixedParts parts = *item.parts;
  const auto attend_parts = [&](const auto& add) {
    for (int64_t part = 0; parts.tiles_before(part) < tiles.end; ++part) {
      const Range planned{parts.tiles_before(part), parts.tiles_before(part + 1)};
      attend_part(job, intersect(planned, tiles), add);
    }
  };
  merge_pieces(job, block_rows_, attend_parts, deliver);
}

void ItemRunner::run(const RunContext& run, const Item& item, const Item* next, CutRule cut_rule,
                     StopCheck& stop) {
  const RowBlock& block = item.block;
  const int tile_keys = run.tiling.tile_keys(block.is_decode);
  const KeySet keys = run.keys_of(item, cut_rule);
  if (keys.size() == 0 && item.first_partial_row != Item::kWholeBlock) {
    std::fill_n(run.parts.states + item.first_partial_row, block.total_rows(), RowState{});
  } else if (block.is_decode) {
    DecodeDriver driver(run, block, run.keys_of(block).tile_count(tile_keys), scratch_,
                        token_blocks_);
    attend_item({run, item, keys, tile_keys, driver, stop});
  } else {
    item_prefetch_.start(run, item, keys, next, cut_rule);
    PrefillDriver driver(run, block, scratch_, dot_strip_, item_prefetch_);
    attend_item({run, item, keys, tile_keys, driver, stop});
  }
}

}  // namespace splitcore
