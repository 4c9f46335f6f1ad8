#include "cpu/score_terms.h"

#include <algorithm>

namespace splitcore {

void apply_score_terms(const RunContext& run, const Panel& panel, Range keys, float* scores) {
  const auto count = static_cast<int>(keys.size());
  if (const auto& cap = run.call.softcap) {
    run.kernels.rows.soft_cap(*cap, count * panel.kernels->rows, scores);
  }
  if (const auto& slopes = run.call.alibi_slopes) {
    PanelSlopes alibi;
    for (int lane = 0; lane < std::max(panel.kernels->rows, run.kernels.lanes); ++lane) {
      const QueryRow row = panel.row_in_lane(lane);
      alibi.slope[lane] =
          read_scalar(run.kernels.rows, slopes->dtype, slopes->row(row.sequence, row.head, 0));
      alibi.position[lane] = static_cast<float>(run.sequences[row.sequence].band.position() +
                                                static_cast<double>(row.query - keys.begin));
    }
    panel.kernels->subtract_distances(alibi, count, scores);
  }
}

}  // namespace splitcore
