#include "attention/cpu/block_panels.h"

#include <algorithm>

namespace splitcore {
namespace {

Coverage coverage_of(const RunContext& run, const Panel& panel) {
  const std::span rows(panel.rows, panel.used_rows);
  if (!run.is_cascade()) {
    const Band& band = run.sequences[rows.front().sequence].band;
    return band.coverage({rows.front().query, rows.back().query + 1});
  }
  // The plan admits to the cascade pass only rows that see all of the shared prefix. But a run with
  // shorter lengths may have moved their bands, so this is checked again.
  const KeySet prefix{{}, {0, run.call.shared_keys}};
  const bool all_see_it = std::ranges::all_of(rows, [&](QueryRow row) {
    const Band& band = run.sequences[row.sequence].band;
    return band.coverage({row.query, row.query + 1}).by_all.contains(prefix.window);
  });
  return {prefix, all_see_it ? prefix : KeySet{}};
}

// How many of a prefill block's rows, from row `first` on, the next panel may take under a block
// mask. A panel ends where the kept blocks change, so that its scores need no masking. That is done
// only if a row of blocks fills whole vectors, which pads at most the first and the last panel.
int rows_that_keep_alike(const RunContext& run, const RowBlock& block, int first) {
  const int64_t group = run.call.group;
  const int lanes = run.kernels.lanes;
  const int rest = block.rows - first;
  if (run.blocks.size.queries % lanes * (group / block.row_step) % lanes != 0) return rest;

  const Sequence& sequence = run.sequences[block.sequence];
  const RowBlock ahead = block.part({first, first + std::min(rest, 2 * run.tiling.panel_rows)});
  const int64_t edge = run.blocks.end_of_alike_queries(ahead.rectangle(group), sequence.starts(),
                                                       sequence.band.keys());
  const int alike = ahead.rows_before_query(edge, group);
  // Two panels of two vectors run faster than one of three and one of one.
  return alike < rest && ceil_div(alike, lanes) == 4 ? 2 * lanes : alike;
}

}  // namespace

RowRectangle Panel::rectangle() const {
  const auto [lowest, highest] =
      std::ranges::minmax(std::span(rows, used_rows), {}, &QueryRow::head);
  return {rows[0].sequence,
          {lowest.head, highest.head + 1},
          {rows[0].query, int64_t{rows[used_rows - 1].query} + 1}};
}

int Panel::choose_size(std::span<const PanelKernels> sizes, int wanted_rows) {
  const auto holds_rows = [=](const PanelKernels& offered) { return offered.rows >= wanted_rows; };
  size = static_cast<int>(std::find_if(sizes.begin(), sizes.end() - 1, holds_rows) - sizes.begin());
  kernels = &sizes[size];
  return std::min(wanted_rows, kernels->rows);
}

BlockPanels::BlockPanels(Arena& arena, const Tiling& tiling)
    : reader_(arena, *tiling.set->rows, tiling.panel_rows, tiling.shape.qk_width),
      pitch_(Tiling::pitch(std::max(tiling.shape.qk_width, tiling.shape.v_width))) {
  const int decode_panels_per_head = ceil_div(tiling.profile->blocks.most_decode_rows,
                                              tiling.kernels().decode[kDecodePanels - 1].rows);
  // A block mask may cut a prefill block into panels of one vector, with two of them part empty.
  const int lanes = tiling.kernels().lanes;
  storage_ = arena.take<Panel>(
      std::max(tiling.block_rows / lanes + 1, tiling.block_heads * decode_panels_per_head));
  // Each head of a decode block may need one spare row, when its last three rows take a panel of
  // four.
  const int64_t rows = tiling.block_rows + std::max(tiling.block_heads, lanes);
  queries_ = arena.take<float>(rows * tiling.query_floats());
  accumulators_ = arena.take<float>(rows * tiling.padded(tiling.shape.v_width));
  dot_queries_ = arena.take<float>(rows * tiling.query_floats());
  extra_queries_ = arena.take<float>(rows * tiling.query_floats());
  staged_ = arena.take<float>(int64_t{tiling.panel_rows} * pitch_);
}

void BlockPanels::lay_out(const RunContext& run, const RowBlock& block,
                          std::span<const PanelKernels> sizes) {
  const int64_t v_width = run.tiling.padded(run.tiling.shape.v_width);
  Panel* panel = storage_;
  int64_t earlier_rows = 0;
  // The cursor skips the keys that no row keeps. If all rows keep the same, the panels need not
  // look.
  const bool rows_differ = !run.kept_for(block).is_one_row();
  for (int row = 0; row < block.total_rows(); ++panel) {
    const int head = row / block.rows;
    const int first = row % block.rows;
    const int wanted_rows = rows_differ && !block.is_decode
                                ? rows_that_keep_alike(run, block, first)
                                : block.rows - first;
    panel->take_rows(sizes, wanted_rows,
                     [&](int index) { return run.row_of(block, head, first + index); });
    panel->first_block_row = row;
    panel->coverage = coverage_of(run, *panel);
    panel->kept = rows_differ ? run.kept_for(panel->rectangle()) : KeptKeys{};
    panel->accumulator = accumulators_ + earlier_rows * v_width;
    const int64_t earlier_floats = earlier_rows * run.tiling.query_floats();
    panel->queries = {queries_ + earlier_floats};
    panel->dot_queries = {dot_queries_ + earlier_floats};
    panel->extra_queries = {extra_queries_ + earlier_floats};
    earlier_rows += panel->kernels->rows;
    row += panel->used_rows;
  }
  panels_ = {storage_, panel};
  per_head_ = std::ssize(panels_) / block.heads;
  accumulator_floats_ = earlier_rows * v_width;
}

void BlockPanels::pack_queries(const RunContext& run, const Panel& panel, PackedQueries& queries,
                               PackQueries pack, std::span<const float> column_scales) {
  const StoredRows& source = &queries == &panel.extra_queries ? *run.call.q_extra : run.call.q;
  reader_.locate(source, panel.kernels->rows,
                 [&](int index) { return run.index_of(panel.rows[index]); });
  reader_.read_values(0, staged_, pitch_);
  float scale = run.call.scale;
  if (!column_scales.empty()) {
    // The softmax scale goes in first, so that a query overflows only if its product with a code of
    // 1 does.
    for (int64_t row = 0; row < panel.kernels->rows; ++row) {
      for (float* query = staged_ + row * pitch_; const float of_column : column_scales) {
        *query = *query * scale * of_column;
        ++query;
      }
    }
    scale = 1;
  }
  pack(staged_, pitch_, static_cast<int>(source.data.width), scale, queries.floats);
  queries.packed_by = pack;
}

void BlockPanels::reset() {
  std::fill_n(accumulators_, accumulator_floats_, 0.0F);
  for (Panel& panel : panels_) {
    PanelSoftmax& state = panel.softmax;
    for (int first = 0; first < panel.kernels->rows; first += kMaxLanes) {
      std::fill_n(state.max + first, kMaxLanes, kMinusInfinity);
      for (float* zeros : {state.sum, state.residue, state.log2_top_weight}) {
        std::fill_n(zeros + first, kMaxLanes, 0.0F);
      }
    }
  }
}

float* BlockPanels::unpack(const RunContext& run, const Panel& panel) {
  panel.kernels->unpack_accumulator(panel.accumulator, run.tiling.shape.v_width, staged_, pitch_);
  return staged_;
}

}  // namespace splitcore
