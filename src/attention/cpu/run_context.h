#pragma once

#include <span>

#include "attention/call/attention_call.h"
#include "attention/call/hooks.h"
#include "attention/cpu/merged_row.h"
#include "attention/cpu/tiling.h"
#include "attention/plan/passes.h"
#include "rows/encoding.h"
#include "rows/row_reader.h"

namespace splitcore {

// Rows of the workspace that hold partial results: results over only some of a row's keys.
struct PartialRows {
  RowState* states = nullptr;
  float* means = nullptr;  // [rows][pitch]. A row whose state is empty may never have been written.
  int pitch = 0;

  RowResult at(int64_t row) const { return {states[row], means + row * pitch}; }
  void put(const RowKernels& kernels, int64_t row, const RowResult& result) const {
    states[row] = result.state;
    write_means(kernels, result, pitch, means + row * pitch);
  }
};

// True if q, K, V and the output are all bfloat16.
inline bool is_bfloat16_throughout(const AttentionCall& call) {
  const auto is_bfloat16 = [](const KvRows& rows) {
    return rows.k.data.dtype == DType::kBFloat16 && rows.v.data.dtype == DType::kBFloat16;
  };
  return call.out.dtype == DType::kBFloat16 && call.q.data.dtype == DType::kBFloat16 &&
         is_bfloat16(call.own) && (!call.shared || is_bfloat16(*call.shared));
}

// The state that is common to all the tasks of one pass.
struct RunContext {
  const AttentionCall& call;
  const Tiling& tiling;
  const AttentionKernels& kernels;
  const RowKernels& row_kernels;
  std::span<const Sequence> sequences;
  PartialRows parts;         // The results of the items of split blocks.
  PartialRows cascade_rows;  // The results of the cascade pass, by `Sequence::cascade_row`.
  bool batch_invariant;      // The plan's option of that name.
  BlockGrid blocks;
  const CascadeQuery* cascade_queries = nullptr;  // Null in the main pass.
  bool hooks_adjust_weights = call.hooks != nullptr && call.hooks->adjusts_weights();
  // True if the softmax rounds every weight to a bfloat16 value, as the bfloat16 dot products need.
  // Blocks that do not use those products round too, so that prefill and decode agree. The rounding
  // error would show in a float32 output.
  bool rounds_weights =
      kernels.bfloat16 != nullptr && is_bfloat16_throughout(call) && !hooks_adjust_weights;

  bool is_cascade() const { return cascade_queries != nullptr; }

  // Returns row `index` of a block. The rows of its first KV head come first, then the next's.
  QueryRow row_of(const RowBlock& block, int index) const {
    return row_of(block, index / block.rows, index % block.rows);
  }
  // The same for row `index` of one of the block's KV heads, which count from its first.
  QueryRow row_of(const RowBlock& block, int head, int index) const {
    return QueryRow::of(block.sequence, block.first_head + head, block.row(index), call.group,
                        cascade_queries);
  }

  // The row's index in q and in the output.
  RowIndex index_of(QueryRow row) const {
    return {row.sequence, row.head, sequences[row.sequence].q_start + row.query};
  }

  // Converts one row to float32, with zeros up to a whole vector.
  void read_row(const RowArray& array, RowIndex at, float* values) const {
    const auto width = static_cast<int>(array.width);
    row_kernels.widen[encoding_of(array.dtype)]({array.row(at), 1, width},
                                                array.element_stride_bytes, values, width);
  }
  // Stores values * factor as one row.
  void write_row(const MutableRowArray& array, RowIndex at, const float* values,
                 float factor) const {
    row_kernels.store[encoding_of(array.dtype)](values, factor, static_cast<int>(array.width),
                                                array.row(at), array.element_stride_bytes);
  }

  // A query head's sink. Without sinks it is minus infinity, which has no weight.
  float sink_of(int64_t head) const {
    const auto& sinks = call.sinks;
    return sinks ? read_scalar(row_kernels, sinks->dtype, sinks->row(0, head, 0)) : kMinusInfinity;
  }

  // The keys that a block takes in this pass, with this run's lengths.
  KeySet keys_of(const RowBlock& block) const {
    const Pass pass{is_cascade(), call.shared_keys, call.group};
    return pass.keys_of(block, sequences[block.sequence]);
  }

  // Those of them that fall to one of the block's items.
  KeySet keys_of(const Item& item, CutRule cut_rule) const {
    return keys_in_run(item.tiles, item.planned, keys_of(item.block),
                       tiling.tile_keys(item.block.is_decode), cut_rule);
  }

  // The keys that the block mask keeps for these rows. Without one, all keys are kept.
  KeptKeys kept_for(const RowRectangle& rows) const {
    return blocks.kept_for(rows, sequences[rows.sequence].starts());
  }
  KeptKeys kept_for(const RowBlock& block) const {
    return blocks.exists() ? kept_for(block.rectangle(call.group)) : KeptKeys{};
  }
};

}  // namespace splitcore
