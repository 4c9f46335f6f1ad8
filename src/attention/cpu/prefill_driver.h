#pragma once

#include "attention/cpu/dot_strip.h"
#include "attention/cpu/driver.h"
#include "attention/cpu/item_prefetch.h"

namespace splitcore {

// Runs a block of many rows of one KV head, as in prefill, or of one panel for each of several KV
// heads, as in speculative decoding.
//
// Arithmetic then sets the speed. So each strip of K and V is converted once, to float32 or to the
// packed form of the dot-product kernels, and all of the block's panels use that copy.
class PrefillDriver final : public Driver {
 public:
  // Lays out the block's panels in `scratch`.
  PrefillDriver(const RunContext& run, const RowBlock& block, DriverScratch& scratch,
                DotStrip& dot_strip, ItemPrefetch& item_prefetch);

  void accumulate(const KeySet& keys, StopCheck& stop) override;
  void accumulate(const KeySet& keys, StopCheck& stop, RepairPass& pass) override;

 private:
  template <class Pass>
  void accumulate_strips(const KeySet& keys, StopCheck& stop, Pass& pass);
  template <class Pass>
  void attend_strip(const KvSpan& strip, Pass& pass);
  template <class Pass>
  void attend_head(Range strip_keys, std::span<Panel> panels, Pass& pass);
  // Each of these takes one panel through the current strip: scores, weights, and weights times V.
  template <class Pass>
  void attend_panel_in_floats(Panel& panel, Range keys, Pass& pass);
  template <class Pass>
  void attend_panel_in_dots(Panel& panel, Range keys, Pass& pass);
  void add_extra_products(Panel& panel, Range keys);
  float* room_for_maxima(Range keys, Visibility visibility);
  void list_prefetches(const KvSpan& current, const KvSpan& next);

  bool takes_int8() const;
  bool packs_as_stored(const RowArray& data, std::span<const PackStrip> packers) const;
  bool reads_stored_keys(const RowArray& keys) const;
  bool reads_stored_values(const KvSpan& strip) const;
  void set_sources(const KvSpan& strip, bool cleans_values);

  const RunContext& run_;
  const RowBlock& block_;
  DriverScratch& scratch_;
  DotStrip& dot_strip_;
  ItemPrefetch& item_prefetch_;
  const DotKernels* dot_kernels_;  // Null if the block's products are taken in float32.
  bool rounds_weights_;            // To bfloat16. The int8 kernels round them in their own way.
  bool copies_keys_ = false;       // See `DotStrip::pack`.
  alignas(kCacheLineBytes) float maxima_[kMaxPanelRows];
};

}  // namespace splitcore
