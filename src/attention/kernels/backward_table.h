// The kernels of the backward pass, as attention/backward calls them. They use the panels, strips
// and score layout of kernel_table.h, and that header's rules apply here too.
#pragma once

#include "attention/kernels/kernel_table.h"

namespace splitcore {

// The most rows in a row block of the backward pass. It is a whole number of any set's panels.
inline constexpr int kMaxBackwardRows = 192;
// The driver stores one tile of weights and one of score gradients: a row block by a strip, as
// [key][row]. Their pitch is an odd number of cache lines, so that the keys fall in different sets
// of L1.
inline constexpr int64_t kTilePitchBytes = (kMaxBackwardRows + kMaxLanes) * sizeof(float);

// What the score gradients need to know of each row of a panel. See `RowTerms`.
struct PanelRowTerms {
  float top[kMaxPanelRows];
  float normaliser[kMaxPanelRows];
  float mean_gradient[kMaxPanelRows];
  float d_lse[kMaxPanelRows];
  float kept_factor[kMaxPanelRows];  // Multiplies the weights that dropout keeps.
};

// A row block's rows of q or d_out, packed for `BackwardProducts::add_to_keys`.
struct PackedRows {
  uint32_t* words;  // It has room for [capacity][width rounded up to a vector].
  int capacity;
  int width;
};

// The matrix products of the backward pass, in one kind of arithmetic. The entries that
// `DotKernels` also has mean the same here, and their packers take staged float32 rows.
struct BackwardProducts {
  struct Panel {
    PackQueries pack_queries;
    decltype(DotKernels::Panel::score) score;
    decltype(DotKernels::Panel::accumulate) accumulate;
    // Copies a panel's float32 [keys][rows] to its place in a tile.
    void (*copy_to_tile)(const float* from, int keys, std::byte* tile);
  };

  int key_multiple;
  // `add_to_keys` takes a multiple of this many keys, which is at most kMaxLanes, and rows from one
  // multiple of `row_multiple` to another.
  int tile_key_multiple;
  int row_multiple;
  int tile_element_bytes;  // A tile holds float32 or bfloat16.
  PackStrip pack_keys;
  PackStrip pack_values;
  // Packs staged rows as the block's rows from `first_row` on. They must fill whole vectors of
  // rows.
  void (*pack_rows)(const RowList& staged, int first_row, const PackedRows& packed);
  // sums[key][column] += the sum of tile[key][row] * packed[row][column], over the rows
  // [first_row, end_row).
  void (*add_to_keys)(const std::byte* tile, int keys, const PackedRows& packed, int first_row,
                      int end_row, float* sums, int pitch);
  Panel prefill[kPrefillPanels];
  void (*enter)();
  void (*leave)();
};

struct BackwardKernels {
  // For each size of panel. It replaces the scores by their weights after dropout, and the products
  // d_out . v by the gradients of the scores. `dropout` may be null.
  void (*differentiate_softmax[kPrefillPanels])(const PanelRowTerms& terms,
                                                const PanelDropout* dropout, int keys,
                                                float* scores, float* products);
  // For each row of a panel of `rows`: sum = sum * state.rescale + the sum of weight * product over
  // the keys. A weight of 0 adds nothing, whatever its product is.
  void (*add_weighted_products)(const float* weights, const float* products, int rows, int keys,
                                const PanelSoftmax& state, float* sums);
  // These two round `count` up to a whole vector.
  // Turns the gradients of soft-capped scores into those of the scores before the cap.
  void (*differentiate_soft_cap)(float cap, const float* capped, int count, float* gradients);
  float (*dot)(const float* a, const float* b, int count);
  BackwardProducts floats;
};

}  // namespace splitcore
