#pragma once

#include "attention/cpu/decode_reading.h"
#include "attention/cpu/driver.h"
#include "attention/cpu/token_block_products.h"

namespace splitcore {

// Runs a block that has only a few rows for each KV head, as in decoding.
//
// Each key then takes little arithmetic, and reading memory sets the speed. So the kernels read K
// and V where they are stored, in strips short enough for V to stay in L1, and the block's heads
// are taken in the order in which they lie in memory.
class DecodeDriver final : public Driver {
 public:
  // Lays out the block's panels in `scratch`. `block_tiles` counts all of the block's tiles.
  DecodeDriver(const RunContext& run, const RowBlock& block, int64_t block_tiles,
               DriverScratch& scratch, TokenBlockProducts& token_blocks);

  void accumulate(const KeySet& keys, StopCheck& stop) override;
  void accumulate(const KeySet& keys, StopCheck& stop, RepairPass& pass) override;

 private:
  template <class Pass>
  void accumulate_spans(const KeySet& keys, StopCheck& stop, Pass& pass);
  template <class Pass>
  void attend_strip(const KvSpan& strip, Pass& pass);
  template <class Pass>
  void attend_panel(Panel& panel, Pass& pass);
  void score(Panel& panel, Range keys);
  void add_extra_products(Panel& panel, Range keys);
  void add_values(Panel& panel, Range keys, bool cleans_values);
  const float* packed_queries(Panel& panel);
  void apply_column_scales(bool cleans_values);

  void set_sources(const KvRows& source);
  void list_prefetches(const KvSpan& current, const KvSpan& next);

  const RunContext& run_;
  const RowBlock& block_;
  DriverScratch& scratch_;
  TokenBlockProducts& token_blocks_;
  int strip_keys_;
  // How the current source is read.
  DecodeReading keys_;
  DecodeReading values_;
  DecodeReading extra_keys_;
};

}  // namespace splitcore
