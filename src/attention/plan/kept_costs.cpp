#include "attention/plan/kept_costs.h"

#include <algorithm>

namespace splitcore {

double kept_cost_before_key(const Workload& workload, const MachineModel& model,
                            const RowBlock& block, int64_t key) {
  const BlockMask& blocks = *workload.blocks;
  const TileModel& tiles = model.tiles(block.is_decode);
  const Band& band = workload.sequences[block.sequence];
  const auto count = [&](const KeptKeys& kept, const KeySet& keys) {
    return static_cast<double>(kept.count(keys.within({0, key})).keys);
  };
  const RowRectangle all = block.rectangle(workload.group);
  const KeptKeys::Count read =
      blocks.kept_for(all).count(band.coverage(all.queries).by_any.within({0, key}));
  const int64_t block_keys = blocks.planned_grid().size.keys;
  const int64_t padding = tiles.pads_keys ? round_up(block_keys, tiles.keys) - block_keys : 0;
  double ns = static_cast<double>(read.keys + read.runs * padding) * tiles.key_ns;

  // Take the rows one row of blocks at a time, but at least as many as the kernels take together.
  const int least_rows = block.is_decode ? block.rows : tiles.row_multiple;
  for (int first = 0; first < block.rows;) {
    const int64_t query = block.part({first, first + 1}).queries(workload.group).begin;
    const int64_t edge =
        blocks.planned_grid().next_row_query(query, blocks.planned_starts(block.sequence));
    const int end = std::max(block.rows_before_query(edge, workload.group),
                             std::min(first + least_rows, block.rows));
    const RowRectangle rows = block.part({first, end}).rectangle(workload.group);
    const KeptKeys kept = blocks.kept_for(rows);
    const Coverage coverage = band.coverage(rows.queries);
    const double full_keys = count(kept, coverage.by_all);
    const double edge_keys = count(kept, coverage.by_any) - full_keys;
    ns += round_up(end - first, tiles.row_multiple) *
          (full_keys * tiles.pair_ns + edge_keys / 2 * (tiles.pair_ns + model.masked_pair_ns));
    first = end;
  }
  return block.heads * ns;
}

}  // namespace splitcore
