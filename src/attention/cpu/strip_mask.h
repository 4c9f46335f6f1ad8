#pragma once

#include <array>

#include "attention/cpu/block_panels.h"
#include "attention/cpu/run_context.h"
#include "runtime/arena.h"

namespace splitcore {

// Applies the band, the tree mask, the block mask, `mask.keep` and the bias to one panel's scores
// over a strip. A driver calls `classify` first, so that it can skip a strip that is wholly hidden,
// and need not call `apply` if no score would change.
class StripMask {
 public:
  StripMask(Arena& arena, const Tiling& tiling);

  // Returns kEmpty if the blocks, `keep` or the bias hide all of `keys` from the panel, kFull if no
  // mask changes any score, and otherwise kPartial. The band never gives kEmpty, so the caller
  // should first trim `keys` to `panel.coverage.by_any`.
  Visibility classify(const RunContext& run, const Panel& panel, Range keys);
  // Adds the bias to `scores`, and sets hidden scores to minus infinity. The last `classify` must
  // have been for the same panel and keys.
  void apply(const RunContext& run, const Panel& panel, Range keys, float* scores);

 private:
  // The entries of the bias, of `keep` or of staged blocks, for the current panel and keys.
  struct DensePart {
    const std::byte* data;
    DType dtype;
    int64_t stride_bytes;  // From one key's entry to the next's.
    // The offset of each row's entry for the first key.
    std::array<int64_t, kMaxPanelRows> offsets_bytes;

    RowList rows(const Panel& panel, Range keys) const {
      return {data, panel.kernels->rows, static_cast<int>(keys.size()), 0, offsets_bytes.data()};
    }
  };

  // Each of these returns false if its mask hides all of `keys` from the panel. If the mask changes
  // some scores without hiding all, it is added to `dense_`.
  bool add_dense(const RunContext& run, const RowArray& array, const Panel& panel, Range keys);
  bool add_blocks(const RunContext& run, const Panel& panel, Range keys);
  // `shown` is [panel rows][kMaxStripKeys].
  bool add_booleans(const RunContext& run, const std::byte* shown, const Panel& panel, Range keys);
  // The part has been put just past the end of `dense_`.
  bool add_next_part(const RunContext& run, const Panel& panel, Range keys);

  int pitch_;
  float* staged_;  // [panel rows][pitch]: one dense part, as a float32 bias.
  // The block mask and the masks of partial blocks, as booleans.
  std::byte* kept_blocks_;
  std::byte* partial_blocks_;
  std::array<DensePart, 4> dense_;
  int dense_count_ = 0;
  bool meets_tree_ = false;
};

}  // namespace splitcore
