#include "attention/cpu/block_masking.h"

#include <algorithm>

namespace splitcore {

void stage_kept_blocks(const RunContext& run, const Panel& panel, Range keys, std::byte* shown) {
  for (int lane = 0; lane < panel.kernels->rows; ++lane, shown += kMaxStripKeys) {
    std::fill_n(shown, keys.size(), std::byte{0});
    run.kept_for(RowRectangle::of(panel.rows[lane])).for_each_run(keys, [&](Range kept) {
      std::fill_n(shown + (kept.begin - keys.begin), kept.size(), std::byte{1});
    });
  }
}

bool stage_partial_blocks(const RunContext& run, const PartialRowArrays& partial,
                          const Panel& panel, Range keys, std::byte* shown) {
  const DenseMaskIndex index = run.call.dense_mask_index();
  const Sequence& sequence = run.sequences[panel.rows[0].sequence];
  const auto [block_queries, block_keys] = partial.size;
  const int64_t first_place = index.column(keys.begin, sequence.kv_start);
  const Range places{first_place, first_place + keys.size()};
  const Range columns{places.begin / block_keys, ceil_div(places.end, block_keys)};
  const int64_t stride = partial.masks.element_stride_bytes;

  bool meets_any = false;
  for (int64_t lane = 0; lane < panel.kernels->rows; ++lane) {
    const QueryRow row = panel.rows[lane];
    const int64_t query = index.row(row.query, sequence.q_start);
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      const int32_t entry = partial.entry({row.sequence, row.head, query / block_queries}, column);
      if (entry < 0) continue;
      if (!meets_any) std::fill_n(shown, panel.kernels->rows * kMaxStripKeys, std::byte{1});
      meets_any = true;
      const Range own = intersect(places, {column * block_keys, (column + 1) * block_keys});
      const std::byte* const from = partial.masks.row(0, entry, query % block_queries) +
                                    (own.begin - column * block_keys) * stride;
      std::byte* const to = shown + lane * kMaxStripKeys + (own.begin - places.begin);
      if (stride == 1) {
        std::copy_n(from, own.size(), to);
      } else {
        for (int64_t key = 0; key < own.size(); ++key) to[key] = from[key * stride];
      }
    }
  }
  return meets_any;
}

}  // namespace splitcore
