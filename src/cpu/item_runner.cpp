#include "cpu/item_runner.h"

#include <algorithm>
#include <memory>

#include "cpu/output.h"

namespace splitcore {

ItemRunner::MergedRows::MergedRows(Arena& arena, int count, int width)
    : rows(arena.take<MergedRow>(count)), totals(arena.take<double>(int64_t{count} * width)) {}

ItemRunner::ItemRunner(Arena& arena, const Tiling& tiling, int merged_rows)
    : segments_(arena, tiling),
      width_(tiling.padded(tiling.shape.v_width)),
      part_rows_(arena, merged_rows, width_),
      block_rows_(arena, merged_rows, width_),
      values_(arena.take<float>(width_)) {}

int ItemRunner::rows_to_merge(const Tiling& tiling, const Item& item) {
  const bool merges = item.parts || item.tiles.size() > tiling.segment_tiles(item.block.narrow);
  return merges ? item.block.total_rows() : 0;
}

template <class Attend, class Take>
void ItemRunner::merge_pieces(const RunContext& run, const MergedRows& merged,
                              const StopCheck& stop, const Attend& attend_pieces,
                              const Take& take) {
  const int rows = segments_.block().total_rows();
  for (int64_t row = 0; row < rows; ++row) {
    std::construct_at(merged.rows + row, run.kernels.rows, merged.totals + row * width_, width_);
  }
  attend_pieces(
      [&](int row, QueryRow /*place*/, const RowResult& piece) { merged.rows[row].add(piece); });
  if (stop.stopped()) return;  // A merge of only some pieces would look like a result.
  for (int row = 0; row < rows; ++row) {
    take(row, run.row_of(segments_.block(), row), merged.rows[row].result(values_));
  }
}

template <class Take>
void ItemRunner::attend_part(const RunContext& run, Range tiles, StopCheck& stop,
                             const Take& take) {
  const int64_t segment_tiles = run.tiling.segment_tiles(segments_.block().narrow);
  if (tiles.size() <= segment_tiles) {
    segments_.attend(run, tiles, stop, take);
    return;
  }
  const auto attend_segments = [&](const auto& add) {
    for (int64_t first = tiles.begin; first < tiles.end; first += segment_tiles) {
      segments_.attend(run, intersect({first, first + segment_tiles}, tiles), stop, add);
    }
  };
  merge_pieces(run, part_rows_, stop, attend_segments, take);
}

void ItemRunner::run(const RunContext& run, const Item& item, StopCheck& stop) {
  const RowBlock& block = item.block;
  // The sequence may be shorter than it was planned.
  const KeySet visible = run.keys_of(item);
  const int64_t tile_count = visible.tile_count(run.tiling.model.tiles(block.narrow).keys);
  const Range tiles = intersect(item.tiles, {0, tile_count});
  if (tiles.empty() && item.tiles.begin > 0) {
    std::fill_n(run.parts.states + item.first_partial_row, block.total_rows(), SoftmaxState{});
    return;
  }

  const auto deliver = [&](int row, QueryRow place, const RowResult& result) {
    if (item.first_partial_row == Item::kWholeBlock) {
      finish_row(run, place, result);
    } else {
      run.parts.put(run.kernels.rows, item.first_partial_row + row, result);
    }
  };
  segments_.start_block(run, block, visible);
  if (!item.parts) {
    attend_part(run, tiles, stop, deliver);
    return;
  }
  const FixedParts parts = *item.parts;
  const auto attend_parts = [&](const auto& add) {
    for (int64_t part = 0; parts.tiles_before(part) < tiles.end; ++part) {
      const Range planned{parts.tiles_before(part), parts.tiles_before(part + 1)};
      attend_part(run, intersect(planned, tiles), stop, add);
    }
  };
  merge_pieces(run, block_rows_, stop, attend_parts, deliver);
}

}  // namespace splitcore
