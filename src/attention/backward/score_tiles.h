#pragma once

#include <array>
#include <optional>
#include <span>

#include "attention/backward/packed_pair.h"
#include "attention/backward/upcoming_rows.h"
#include "attention/cpu/strip_mask.h"
#include "runtime/stop_check.h"

namespace splitcore {

// Rows of one sequence, for `ScoreTiles` to load. Row r is query r / heads of the query head
// first_head + r % heads, and all of those heads must share a KV head.
struct HeadRows {
  int32_t sequence;
  int64_t first_head;
  int64_t heads;
  Range rows;

  Range queries() const { return {rows.begin / heads, (rows.end - 1) / heads + 1}; }
  RowRectangle rectangle() const { return {sequence, {first_head, first_head + heads}, queries()}; }
  QueryRow row(int64_t index) const {
    const int64_t at = rows.begin + index;
    return {sequence, static_cast<int32_t>(first_head + at % heads),
            static_cast<int32_t>(at / heads)};
  }
};

// Recomputes scores, weights and the scores' gradients, for one panel and one strip at a time. It
// holds a key range and a row block, either of which can be replaced without the other.
class ScoreTiles {
 public:
  // Whether the pairs are also packed for `add_to_rows` and `add_to_keys`.
  enum class Sums : bool { kNone, kWanted };

  ScoreTiles(Arena& arena, const BackwardContext& context, Sums sums);

  // At most `KeyRangeSizes::most_keys`. Only keys that a block mask keeps for `rows` are read, so
  // `rows` must hold all the rows that will be loaded with these keys.
  void load_keys(const KeyRange& range, const RowRectangle& rows);
  // At least one row, and at most `BackwardTiling::block_rows`. Their `RowTerms` must be set.
  void load_rows(const HeadRows& rows);

  // Calls visit(strip) with the keys of each strip that some loaded row may see.
  template <class Visit>
  void for_each_strip(StopCheck& stop, const Visit& visit) const {
    const BackwardProducts& products = context_.products;
    products.enter();
    for (int strip = 0; !keys_of(strip).empty() && !stop.stopped(); ++strip) {
      // Call `enter` again after a poll, because the poll may run user code that undoes its set-up.
      if (stop.poll()) products.enter();
      if (const auto keys = visible_keys(strip, visible_)) visit(*keys);
    }
    products.leave();
  }

  // Sets `weights()` to the panel's scores over the keys of a strip that it may see, and returns
  // those keys. Returns nothing if the masks hide the whole strip.
  std::optional<StripKeys> score(const Panel& panel, int strip);
  // Follows `score`. Advances the panel's online softmax, as the forward pass does, but with the
  // products d_out . v in place of V. `sums` is the accumulator, with one float for each row.
  void advance_softmax(Panel& panel, const StripKeys& keys, float* sums);
  // Follows `score`. Sets `weights()` to the weights after dropout, and `gradients()` to the
  // gradients of the scores, which are also those of the bias.
  void differentiate_softmax(const Panel& panel, const StripKeys& keys);
  // Follows `differentiate_softmax`. Takes `gradients()` back through any soft cap.
  void differentiate_soft_cap(const Panel& panel, const StripKeys& keys);

  // Both are float32 [keys][panel rows].
  const float* weights() const { return weights_; }
  const float* gradients() const { return gradients_; }
  // The products with K and with V each prefetch one share of these.
  UpcomingRows& upcoming() { return upcoming_; }
  // About how many strips `for_each_strip` visits.
  int64_t visible_strips() const {
    return visible_.kept.count(visible_.in_band.within(keys_)).keys /
           context_.tiling.ranges.strip_keys;
  }
  std::span<Panel> panels() const { return panels_; }
  const PackedPair& pair(size_t index) const { return *pairs_[index]; }

 private:
  Range keys_of(int strip) const;
  std::optional<StripKeys> visible_keys(int strip, const SeenByRows& visible) const;
  void load_terms(const Panel& panel, const PackedPair::PanelRows& not_finite);

  const BackwardContext& context_;
  StripMask mask_;
  UpcomingRows upcoming_;
  std::array<std::optional<PackedPair>, kMostPairs> pairs_;
  Panel* panel_storage_;
  PanelRowTerms* terms_;  // For each panel.
  float* weights_;
  float* gradients_;
  float* capped_;  // The scores just after the soft cap.

  Range keys_;
  std::span<Panel> panels_;
  SeenByRows visible_;  // To any of the loaded rows.
};

}  // namespace splitcore
