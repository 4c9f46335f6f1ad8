#include "attention/plan/row_blocks.h"

#include <algorithm>

#include "core/check.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

// Blocks are made small enough for each worker to get about this many tiles. The line is cut only
// between tiles, so this bounds the imbalance between workers at about 3%.
constexpr double kTilesPerWorker = 32;
// The fewest panels to which a prefill block is shrunk for the sake of balance. A block of one
// panel would convert each strip of K and V for too few rows.
constexpr int64_t kMinBlockPanels = 2;

// Chooses the size of a workload's row blocks, and cuts each sequence into them. Larger blocks use
// K and V more efficiently, and smaller ones balance better.
class BlockCutter {
 public:
  BlockCutter(const Workload& workload, const MachineModel& model)
      : workload_(workload), model_(model) {
    // Estimate how many tiles there would be with the smallest blocks: one KV head in decode, and
    // one panel in prefill. The keys of one typical query stand for those of its whole sequence.
    double smallest_tiles = 0;
    // A batch-invariant block counts as at most 128 tiles. It can be cut only between its fixed
    // parts, which are few however long the sequence is.
    const int64_t most_tiles = workload.batch_invariant ? 128 : kMaxTokens;
    for (const Band& band : workload.sequences) {
      if (band.queries() == 0) continue;
      const int64_t rows = rows_of(band);
      const bool is_decode = rows <= model.decode_rows;
      const int64_t typical = is_decode ? band.queries() - 1 : band.queries() / 2;
      const KeySet keys = band.coverage({typical, typical + 1}).by_any;
      smallest_tiles += static_cast<double>(is_decode ? 1 : ceil_div(rows, model.panel_rows)) *
                        static_cast<double>(std::clamp<int64_t>(
                            keys.tile_count(model.tiles(is_decode).keys), 1, most_tiles));
    }
    smallest_tiles *= static_cast<double>(workload.kv_heads);
    if (workload.blocks != nullptr) smallest_tiles *= workload.blocks->density();
    const double size =
        model.workers == 1 ? model.block_rows : smallest_tiles / model.workers / kTilesPerWorker;
    most_heads_or_panels_ = static_cast<int64_t>(std::clamp<double>(size, 1, model.block_rows));
  }

  // How many blocks a sequence has. A count far above kMaxRowBlocks is capped, so it cannot
  // overflow.
  int64_t count(const Band& band) const {
    const Grid grid = grid_of(band);
    return grid.head_blocks * grid.row_step * std::min(grid.row_blocks, kMaxRowBlocks + 1);
  }

  void append(int32_t sequence, std::vector<RowBlock>& blocks) const {
    const Band& band = workload_.sequences[sequence];
    const Grid grid = grid_of(band);
    const int64_t rows = rows_of(band) / grid.row_step;
    const int64_t panels = ceil_div(rows, model_.panel_rows);
    for (int64_t head_block = 0; head_block < grid.head_blocks; ++head_block) {
      const Range heads = even_piece(workload_.kv_heads, grid.head_blocks, head_block);
      for (int64_t row_block = 0; row_block < grid.row_step * grid.row_blocks; ++row_block) {
        const int64_t head_in_group = row_block / grid.row_blocks;
        const Range piece = even_piece(panels, grid.row_blocks, row_block % grid.row_blocks);
        const int64_t first_row = piece.begin * model_.panel_rows;
        const int64_t end_row = std::min(piece.end * model_.panel_rows, rows);
        blocks.push_back({.sequence = sequence,
                          .first_head = static_cast<int32_t>(heads.begin),
                          .heads = static_cast<int32_t>(heads.size()),
                          .rows = static_cast<int32_t>(end_row - first_row),
                          .first_row = first_row * grid.row_step + head_in_group,
                          .is_decode = rows_of(band) <= model_.decode_rows,
                          .row_step = static_cast<int32_t>(grid.row_step)});
      }
    }
  }

 private:
  // How many pieces a sequence's KV heads, and the rows of each head, are cut into.
  struct Grid {
    int64_t head_blocks;
    int64_t row_blocks;
    // The `RowBlock::row_step`. If it is above 1, `row_blocks` counts those of one query head.
    int64_t row_step = 1;
  };

  int64_t rows_of(const Band& band) const { return band.queries() * workload_.group; }

  Grid grid_of(const Band& band) const {
    const int64_t rows = rows_of(band);
    if (rows == 0) return {0, 0};
    const BlockMask* const blocks = workload_.blocks;
    // With few rows, reading K and V takes much of the time, and is faster if KV heads that lie
    // side by side in memory are in one block. A split batch-invariant block stores all of its
    // fixed parts, so several panels would take too much of the workspace.
    const bool is_decode = rows <= model_.decode_rows;
    if (is_decode ||
        (rows <= model_.panel_rows && blocks == nullptr && !workload_.batch_invariant)) {
      // The KV heads of a block go through the same keys.
      if (blocks != nullptr && blocks->varies_by_head()) return {workload_.kv_heads, 1};
      const int64_t fitting =
          model_.block_rows / round_up(rows, model_.tiles(is_decode).row_multiple);
      const int64_t heads = std::min({fitting, most_heads_or_panels_, int64_t{model_.block_heads}});
      return {ceil_div(workload_.kv_heads, heads), 1};
    }
    int64_t panels = model_.block_rows / model_.panel_rows;
    if (!workload_.batch_invariant) {
      panels = std::min(panels, std::max(most_heads_or_panels_, kMinBlockPanels));
    }
    const int64_t step = blocks != nullptr ? workload_.group / blocks->heads_together(
                                                                   workload_.group, band.queries())
                                           : 1;
    return {workload_.kv_heads, ceil_div(rows / step, panels * model_.panel_rows), step};
  }

  const Workload& workload_;
  const MachineModel& model_;
  // The block size that balances well: KV heads if each has few rows, and otherwise panels.
  int64_t most_heads_or_panels_ = 1;
};

}  // namespace

std::vector<RowBlock> cut_row_blocks(const Workload& workload, const MachineModel& model) {
  const BlockCutter cutter(workload, model);
  int64_t count = 0;
  for (const Band& band : workload.sequences) {
    count += cutter.count(band);
    if (count > kMaxRowBlocks) {
      fail("the queries and heads fill more than ", kMaxRowBlocks,
           " row blocks; expected at most that many in one call");
    }
  }
  std::vector<RowBlock> blocks;
  blocks.reserve(count);
  for (int32_t sequence = 0; sequence < std::ssize(workload.sequences); ++sequence) {
    cutter.append(sequence, blocks);
  }
  return blocks;
}

}  // namespace splitcore
