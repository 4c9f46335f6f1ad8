// Masks for single blocks of a block mask. They are not public: the Python package passes those of
// PyTorch's FlexAttention this way, so that it never builds a full mask.
#pragma once

#include "core/row_array.h"
#include "splitcore/mask.h"

namespace splitcore {

// A query sees a key of a kept block only if that block's mask, if it has one, is true there.
struct PartialBlocks {
  // int32 [batch or 1, q_heads or 1, rows of blocks, columns of blocks]: each block's index in
  // `masks`, or -1 if it has no mask.
  TensorView index;
  TensorView masks;  // Boolean [any number, a block's queries, a block's keys].
};

// `PartialBlocks` that have been checked.
struct PartialRowArrays {
  RowArray index;
  RowArray masks;  // The head axis counts the masks.
  BlockSize size;

  int32_t entry(RowIndex row_of_blocks, int64_t column) const {
    return *reinterpret_cast<const int32_t*>(index.row(row_of_blocks) +
                                             column * index.element_stride_bytes);
  }
};

}  // namespace splitcore
