#include "attention/cpu/panel_terms.h"

#include <algorithm>
#include <array>

namespace splitcore {

void subtract_alibi(const RunContext& run, const Panel& panel, Range keys, float* scores) {
  const RowArray& slopes = *run.call.alibi_slopes;
  PanelSlopes alibi;
  for (int lane = 0; lane < std::max(panel.kernels->rows, run.kernels.lanes); ++lane) {
    const QueryRow row = panel.row_in_lane(lane);
    alibi.slope[lane] =
        read_scalar(run.row_kernels, slopes.dtype, slopes.row(row.sequence, row.head, 0));
    alibi.position[lane] = static_cast<float>(run.sequences[row.sequence].band.position() +
                                              static_cast<double>(row.query - keys.begin));
  }
  panel.kernels->subtract_distances(alibi, static_cast<int>(keys.size()), scores);
}

PanelDropout panel_dropout(const CheckedDropout& dropout, const Panel& panel, int lanes,
                           int64_t first_key) {
  PanelDropout table;
  for (int lane = 0; lane < std::max(panel.kernels->rows, lanes); ++lane) {
    const uint64_t hash = dropout.hash_of(panel.row_in_lane(lane));
    table.start[lane] = static_cast<uint32_t>(hash);
    table.salt[lane] = static_cast<uint32_t>(hash >> 32);
  }
  table.first_key = static_cast<uint32_t>(first_key);
  table.threshold = dropout.threshold;
  return table;
}

void drop_panel_weights(const RunContext& run, const Panel& panel, Range keys, float* weights) {
  const PanelDropout dropout =
      panel_dropout(*run.call.dropout, panel, run.kernels.lanes, keys.begin);
  panel.kernels->drop_weights(dropout, static_cast<int>(keys.size()), weights);
}

void list_kept_keys(const AttentionKernels& kernels, const CheckedDropout& dropout, QueryRow row,
                    std::span<bool> kept) {
  Panel panel;
  panel.kernels = &kernels.decode[0];
  panel.rows[0] = row;
  PanelDropout table = panel_dropout(dropout, panel, kernels.lanes, 0);
  std::array<float, kMaxStripKeys> weights;
  for (size_t first = 0; first < kept.size(); first += weights.size()) {
    weights.fill(1);
    table.first_key = static_cast<uint32_t>(first);
    panel.kernels->drop_weights(table, kMaxStripKeys, weights.data());
    std::copy_n(weights.begin(), std::min(weights.size(), kept.size() - first), &kept[first]);
  }
}

}  // namespace splitcore
