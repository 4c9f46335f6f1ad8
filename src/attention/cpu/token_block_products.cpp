#include "attention/cpu/token_block_products.h"

#include <algorithm>

#include "attention/cpu/non_finite_values.h"

namespace splitcore {

TokenBlockProducts::TokenBlockProducts(Arena& arena, const Tiling& tiling)
    : padded_width_(tiling.padded(tiling.shape.v_width)) {
  const int64_t rows = tiling.kernels().decode[kDecodePanels - 1].rows;
  scaled_queries_ = arena.take<float>(rows * tiling.query_floats());
  sums_ = arena.take<float>(rows * padded_width_);
}

void TokenBlockProducts::score(const RunContext& run, const DecodeProducts& products,
                               BlockPanels& panels, Panel& panel, OperandStrip& strip, Range keys,
                               PrefetchList& prefetch, float* scores) {
  const float* const queries = panels.packed(run, panel, panel.queries, products.pack_queries);
  while (!keys.empty()) {
    const Range block = strip.first_block(keys);
    const float* const scales = strip.column_scales(block.begin).data();
    if (products.scale_queries(queries, scales, strip.width(), scaled_queries_)) {
      products.score(scaled_queries_, {strip.view(block).rows}, prefetch.take(), /*add=*/false,
                     scores);
    } else {
      // A query times a huge scale may overflow although its products with the keys do not.
      const DecodeProducts& floats = run.kernels.float_decode->plain[kFloat32Row][panel.size];
      floats.score(panels.packed(run, panel, panel.dot_queries, floats.pack_queries),
                   {strip.staged_rows(block)}, prefetch.take(), /*add=*/false, scores);
    }
    scores += block.size() * panel.kernels->rows;
    keys.begin = block.end;
  }
}

void TokenBlockProducts::accumulate(const DecodeProducts& products, const Panel& panel,
                                    float* weights, OperandStrip& strip, Range keys,
                                    bool cleans_values, PrefetchList& prefetch) {
  const int rows = panel.kernels->rows;
  for (const PanelSoftmax* state = &panel.softmax; !keys.empty(); state = &kNoRescaling) {
    const Range block = strip.first_block(keys);
    std::fill_n(sums_, rows * padded_width_, 0.0F);
    products.accumulate(weights, {strip.view(block).rows}, prefetch.take(), kNoRescaling, sums_);
    const std::span<float> scales = strip.column_scales(block.begin);
    if (cleans_values) clean_scales(scales);
    panel.kernels->add_scaled_columns(sums_, scales.data(), strip.width(), state->rescale,
                                      panel.accumulator);
    weights += block.size() * rows;
    keys.begin = block.end;
  }
}

}  // namespace splitcore
