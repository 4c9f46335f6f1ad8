// The two matrix products of decode panels, as the decode driver calls them. They have the columns
// in the vector lanes, read K and V where they are stored, and convert them in registers.
//
// This header is compiled with each instruction set's flags, so it must not define a function that
// the linker could see: see simd/simd.h.
#pragma once

#include "attention/kernels/kernel_table.h"

namespace splitcore {

// Dense rows of K or V. A kernel's result depends only on their values, and never on whether they
// have a stride or a list of offsets. Batch invariance relies on that.
struct DecodeRows : RowList {
  // For MX codes, the scales as [row][block], with room for kRowListSlack more rows.
  const float* block_scales = nullptr;
};

// The products for one encoding and one size of panel.
struct DecodeProducts {
  PackQueries pack_queries;  // Each encoding has its own packing.
  // scores = queries . keys, or with `add`, scores += queries . keys
  void (*score)(const float* packed, const DecodeRows& keys, const Lookahead& ahead, bool add,
                float* scores);
  // accumulator = accumulator * state.rescale + weights . values
  // The accumulator has one layout for all encodings. The kernel may write after the last weight.
  void (*accumulate)(float* weights, const DecodeRows& values, const Lookahead& ahead,
                     const PanelSoftmax& state, float* accumulator);
  // Null, or sets `scaled` to the packed queries with each column multiplied by its factor, which
  // is a power of two. Returns false if a product is not finite.
  bool (*scale_queries)(const float* packed, const float* factors, int width,
                        float* scaled) = nullptr;

  // True if these products can take a strip in pieces, as MX blocks along the tokens need. Their
  // `accumulate` then writes no weight, so it does not spoil those of the next piece.
  [[gnu::always_inline]] bool takes_token_blocks() const { return scale_queries != nullptr; }
};

// The products in one kind of arithmetic. An encoding that it does not take has null entries.
struct DecodeTable {
  // The kernels load a row's last columns so that the load ends with the row. So rows must be at
  // least this wide, or be padded with zeros to this width.
  int least_width;
  int width_multiple = 1;
  // For floats and for codes. The driver applies any scales of whole keys or columns.
  DecodeProducts plain[kEncodings][kDecodePanels];
  // For MX codes whose rows are whole blocks.
  DecodeProducts block_scaled[kEncodings][kDecodePanels];
};

// The tables that instruction-set extensions add to `AttentionKernels`.
extern const DecodeTable kAvx512VnniDecode;
extern const DecodeTable kAvx512BFloat16Decode;
extern const DecodeTable kAvx512VbmiDecode;
extern const DecodeTable kNeonBFloat16Decode;

}  // namespace splitcore
