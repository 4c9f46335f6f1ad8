#pragma once

#include <algorithm>
#include <span>

#include "attention/cpu/run_context.h"
#include "rows/row_reader.h"

namespace splitcore {

// The softmax state with which the `accumulate` kernels add without rescaling.
inline constexpr PanelSoftmax kNoRescaling = [] {
  PanelSoftmax state{};
  std::ranges::fill(state.rescale, 1.0F);
  return state;
}();

// A panel's queries, in the order that some score kernel reads.
struct PackedQueries {
  float* floats;
  PackQueries packed_by = nullptr;  // Null until they are first packed.
};

// The rows of one KV head that one kernel call takes, with their running state.
struct Panel {
  PanelSoftmax softmax;
  const PanelKernels* kernels;
  int size;  // The index of `kernels`, and of the products for this many rows, in their tables.
  // `kernels->rows` entries. If fewer are used, the last used row repeats to fill the panel.
  QueryRow rows[kMaxPanelRows];
  int used_rows;
  int first_block_row;  // The index of rows[0] in its row block.
  Coverage coverage;    // The keys that the band shows to these rows.
  KeptKeys kept;        // The keys that a block mask keeps for them.
  // `BlockPanels::packed` fills these three.
  PackedQueries queries;
  PackedQueries dot_queries;    // A second packing, for a driver that needs two at once.
  PackedQueries extra_queries;  // The queries of `qk_extra`.
  float* accumulator;           // The sums of weight * value, in the kernels' own layout.

  // Takes the smallest of `sizes` that holds `wanted_rows`, or else the largest, and fills it with
  // row_of(0), row_of(1) and so on.
  template <class RowOf>
  void take_rows(std::span<const PanelKernels> sizes, int wanted_rows, const RowOf& row_of) {
    used_rows = choose_size(sizes, wanted_rows);
    for (int index = 0; index < used_rows; ++index) rows[index] = row_of(index);
    std::fill(rows + used_rows, rows + kernels->rows, rows[used_rows - 1]);
  }

  // The smallest rectangle that holds the rows, which must be of one sequence.
  RowRectangle rectangle() const;

  // Returns the row for entry `lane` of a per-row table, such as `PanelWindows`. If the panel's
  // rows do not fill a vector, they repeat until they do.
  QueryRow row_in_lane(int lane) const {
    return rows[lane < kernels->rows ? lane : lane % kernels->rows];
  }

 private:
  // Sets `size` and `kernels`, and returns how many of the rows fit.
  int choose_size(std::span<const PanelKernels> sizes, int wanted_rows);
};

// The panels of the current row block, and the memory of their queries and accumulators.
class BlockPanels {
 public:
  BlockPanels(Arena& arena, const Tiling& tiling);

  // Cuts a block into panels. `sizes` are those that the driver offers, smallest first.
  void lay_out(const RunContext& run, const RowBlock& block, std::span<const PanelKernels> sizes);
  // Returns `queries`, one of the panel's three, as `pack` packs them. They are packed only if they
  // are not in that form yet. Each column is first multiplied by any scale in `column_scales`.
  const float* packed(const RunContext& run, const Panel& panel, PackedQueries& queries,
                      PackQueries pack, std::span<const float> column_scales = {}) {
    if (queries.packed_by != pack) pack_queries(run, panel, queries, pack, column_scales);
    return queries.floats;
  }
  // Clears the softmax states and the accumulators, as before the first key.
  void reset();

  std::span<Panel> all() const { return panels_; }
  // The panels of one KV head. `head` counts from the block's first.
  std::span<Panel> of_head(int64_t head) const {
    return panels_.subspan(head * per_head_, per_head_);
  }
  // Every panel's accumulator, end to end.
  std::span<const float> accumulators() const {
    return {accumulators_, accumulators_ + accumulator_floats_};
  }

  // Copies a panel's accumulator to a buffer of [rows][pitch()], which the next call overwrites.
  float* unpack(const RunContext& run, const Panel& panel);
  int pitch() const { return pitch_; }

 private:
  void pack_queries(const RunContext& run, const Panel& panel, PackedQueries& queries,
                    PackQueries pack, std::span<const float> column_scales);

  RowReader reader_;
  Panel* storage_;
  float* queries_;
  float* dot_queries_;
  float* extra_queries_;
  float* accumulators_;
  int pitch_;
  float* staged_;  // [panel rows][pitch]: queries before packing, or an unpacked accumulator.

  std::span<Panel> panels_;
  int64_t per_head_ = 0;
  int64_t accumulator_floats_ = 0;
};

}  // namespace splitcore
