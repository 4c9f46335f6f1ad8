#pragma once

#include <bitset>

#include "attention/backward/backward_context.h"
#include "attention/cpu/block_panels.h"

namespace splitcore {

// Some keys of one strip of the loaded key range.
struct StripKeys {
  int strip;  // The strip's index in the range.
  int first;  // The index in the strip of the first of `keys`.
  Range keys;

  int count() const { return static_cast<int>(keys.size()); }
};

// One `OperandPair` over a row block and a key range, packed for its three matrix products:
//
//   multiply     products = rows . keys
//   add_to_rows  the rows' sums += factors * keys
//   add_to_keys  the keys' sums += factors * rows
//
// The factors are weights or score gradients. A hidden key's are 0, but 0 times NaN is NaN. So the
// last two products read copies in which every element that is not finite is 0. Where such an
// element is visible, it has already made the factors NaN through `multiply`.
class PackedPair {
 public:
  using PanelRows = std::bitset<kMaxPanelRows>;

  // `staged` is scratch memory for a strip or a panel of the widest pair.
  PackedPair(Arena& arena, const BackwardContext& context, const OperandPair& operands,
             float* staged);

  // Keys that are not kept are not read. They are packed as zeros, or not at all if they fill a
  // strip.
  void load_keys(const KeyRange& range, const KeptKeys& kept);
  // Packs one panel of the block, and clears its sums. Returns the rows that are not all finite.
  PanelRows load_rows(const Panel& panel);
  // Pads the block after its last panel, to the multiple of rows that `add_to_keys` takes.
  void end_rows(int end_row);

  // `products` and `factors` are float32 [keys][panel rows].
  void multiply(const Panel& panel, const StripKeys& keys, const Lookahead& ahead,
                float* products) const;
  void add_to_rows(const Panel& panel, const StripKeys& keys, const float* factors) const;
  // `tile` has the whole block's factors: see `BackwardProducts::add_to_keys`.
  void add_to_keys(const std::byte* tile, int keys, Range rows, float* sums) const;

  // Returns a panel's sums as float32 [rows][pitch()], in `staged`.
  float* unpack_row_sums(const Panel& panel) const;
  int pitch() const { return pitch_; }
  const OperandPair& operands() const { return operands_; }

 private:
  // Converts `rows` to the staged rows from `first` on.
  void stage(const RowArray& array, const RowList& rows, int64_t first) const;
  void stage_keys(const KeyRange& strip, const KeptKeys& kept) const;
  RowList staged_rows(int count) const;
  // Zeroes a staged row's elements that are not finite. Returns true if it had any.
  bool clean_row(int64_t row) const;
  PackedStrip strip_of(uint32_t* words, int strip) const;
  float* packed_panel(const Panel& panel) const;
  float* sums_of(const Panel& panel) const;

  const BackwardContext& context_;
  OperandPair operands_;
  int pitch_;
  int padded_width_;
  float* staged_;
  RowLocator locator_;
  float* units_;  // The packers write these, and the bfloat16 products never read them.
  int64_t loaded_keys_ = 0;

  uint32_t* keys_to_multiply_;
  float* rows_to_multiply_;
  // Null without `d_rows`.
  uint32_t* keys_to_add_ = nullptr;
  float* row_sums_ = nullptr;
  PackedRows rows_to_add_{};  // Its words are null without `d_keys`.
};

}  // namespace splitcore
