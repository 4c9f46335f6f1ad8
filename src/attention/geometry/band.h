// The one place that turns a Mask into visible keys and tile classes.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "splitcore/mask.h"

namespace splitcore {

inline int64_t value_for(const PerSequence& values, int64_t sequence) {
  const auto* one = std::get_if<int64_t>(&values);
  return one != nullptr ? *one : std::get<std::vector<int64_t>>(values)[sequence];
}

// Keys as a prefix and a window. After `of`, the prefix is empty unless a gap parts the two.
struct KeySet {
  Range prefix;
  Range window;

  // The prefix must not begin after the window.
  SPLITCORE_HOST_DEVICE static constexpr KeySet of(Range prefix, Range window) {
    if (prefix.empty() || window.empty() || window.begin <= prefix.end) {
      return {{}, hull(prefix, window)};
    }
    return {prefix, window};
  }

  SPLITCORE_HOST_DEVICE constexpr bool contains(Range keys) const {
    return window.contains(keys) || prefix.contains(keys);
  }

  // `keys` without the keys at either end that are not in the set.
  constexpr Range trim(Range keys) const {
    return hull(intersect(keys, prefix), intersect(keys, window));
  }

  SPLITCORE_HOST_DEVICE constexpr KeySet within(Range keys) const {
    return of(intersect(prefix, keys), intersect(window, keys));
  }

  SPLITCORE_HOST_DEVICE constexpr int64_t size() const { return prefix.size() + window.size(); }

  // The keys at these places in the set, whose first key is at place 0.
  SPLITCORE_HOST_DEVICE constexpr KeySet slice(Range places) const {
    const int64_t shift = window.begin - prefix.size();
    return of(intersect(prefix, {prefix.begin + places.begin, prefix.begin + places.end}),
              intersect(window, {shift + places.begin, shift + places.end}));
  }

  constexpr int64_t count_before(int64_t key) const {
    return intersect(prefix, {0, key}).size() + intersect(window, {0, key}).size();
  }

  // Tiles start at the first key of each range, so none is spent on hidden keys, and a shorter
  // sequence never has more of them.
  SPLITCORE_HOST_DEVICE constexpr int64_t tile_count(int64_t tile_keys) const {
    return ceil_div(prefix.size(), tile_keys) + ceil_div(window.size(), tile_keys);
  }

  SPLITCORE_HOST_DEVICE constexpr Range tile(int64_t index, int64_t tile_keys) const {
    const int64_t prefix_tiles = ceil_div(prefix.size(), tile_keys);
    const Range range = index < prefix_tiles ? prefix : window;
    const int64_t within = index < prefix_tiles ? index : index - prefix_tiles;
    const int64_t begin = range.begin + within * tile_keys;
    return {begin, smaller(begin + tile_keys, range.end)};
  }

  // From the first key of these tiles to their last.
  SPLITCORE_HOST_DEVICE constexpr Range span(Range tiles, int64_t tile_keys) const {
    if (tiles.empty()) return {};
    return hull(tile(tiles.begin, tile_keys), tile(tiles.end - 1, tile_keys));
  }

  // The keys of the set that these tiles hold.
  SPLITCORE_HOST_DEVICE constexpr KeySet in_tiles(Range tiles, int64_t tile_keys) const {
    return within(span(tiles, tile_keys));
  }

  // The next consecutive keys of the set, from `key` on. There are at most `most_keys`, and they
  // all lie on one side of `seam`. The result is empty after the last key.
  SPLITCORE_HOST_DEVICE constexpr Range run_from(int64_t key, int64_t most_keys,
                                                 int64_t seam) const {
    const Range& range = key < prefix.end ? prefix : window;
    const int64_t begin = larger(key, range.begin);
    if (begin >= range.end) return {};
    const int64_t end = begin < seam ? smaller(range.end, seam) : range.end;
    return {begin, smaller(end, begin + most_keys)};
  }
};

// What a group of queries sees. Keys outside `by_any` make empty tiles, and those inside `by_all`
// full ones.
struct Coverage {
  KeySet by_any;
  KeySet by_all;
};

// One sequence's share of a mask's fields.
struct BandRule {
  int64_t left;
  int64_t right;
  int64_t offset;
  int64_t prefix;
  Align align;

  static BandRule of(const Mask& mask, int64_t sequence) {
    return {value_for(mask.left, sequence), value_for(mask.right, sequence),
            value_for(mask.offset, sequence), value_for(mask.prefix, sequence), mask.align};
  }
};

// One sequence's band and prefix.
class Band {
 public:
  Band() = default;
  Band(const Mask& mask, int64_t sequence, int64_t queries, int64_t keys)
      : Band(BandRule::of(mask, sequence), queries, keys) {}

  SPLITCORE_HOST_DEVICE Band(const BandRule& rule, int64_t queries, int64_t keys)
      : queries_(queries), keys_{0, keys}, prefix_(rule.prefix) {
    // Holds any sum of a mask's 64-bit fields.
    using Wide = __int128_t;
    const Wide position =
        Wide{rule.offset} + (rule.align == Align::kBottomRight ? keys - queries : 0);
    position_ = static_cast<double>(position);
    // An edge further out than this is outside the keys for every query.
    const auto clip = [&](Wide edge) {
      return static_cast<int64_t>(smaller<Wide>(larger<Wide>(edge, -queries), keys));
    };
    begin_ = rule.left == Mask::kUnbounded ? -queries : clip(position - rule.left);
    end_ = rule.right == Mask::kUnbounded ? keys : clip(position + rule.right + 1);
    if (end_ <= begin_) begin_ = end_ = -queries;
  }

  SPLITCORE_HOST_DEVICE int64_t queries() const { return queries_; }
  SPLITCORE_HOST_DEVICE Range keys() const { return keys_; }
  // Query 0's p, for ALiBi.
  SPLITCORE_HOST_DEVICE double position() const { return position_; }
  SPLITCORE_HOST_DEVICE Range prefix() const { return intersect(keys_, {0, prefix_}); }
  SPLITCORE_HOST_DEVICE Range window(int64_t query) const {
    return intersect(keys_, {begin_ + query, end_ + query});
  }
  // A tree rules over as many of the last keys as there are queries.
  SPLITCORE_HOST_DEVICE Range tree_keys() const { return {keys_.end - queries_, keys_.end}; }

  // `queries` is not empty. Windows slide by one key for each query, so their union has no gap.
  SPLITCORE_HOST_DEVICE Coverage coverage(Range queries) const {
    const int64_t first = queries.begin;
    const int64_t last = queries.end - 1;
    return {KeySet::of(prefix(), intersect(keys_, {begin_ + first, end_ + last})),
            KeySet::of(prefix(), intersect(keys_, {begin_ + last, end_ + first}))};
  }

  // The same band, less the keys before `key`.
  SPLITCORE_HOST_DEVICE Band from_key(int64_t key) const {
    Band rest = *this;
    rest.keys_.begin = key;
    return rest;
  }

  // The rule that gives the same band to a block of the score matrix, when the block is run as a
  // sequence of its own. The block begins at this query and this key.
  BandRule rule_of_block(int64_t first_query, int64_t first_key) const {
    const int64_t shift = first_query - first_key;
    return {.left = -(begin_ + shift),
            .right = end_ + shift - 1,
            .offset = 0,
            .prefix = larger<int64_t>(prefix_ - first_key, 0),
            .align = Align::kTopLeft};
  }

  // How many visible pairs these queries form with the keys before `key`.
  int64_t pairs_before(Range queries, int64_t key) const;

  bool operator==(const Band&) const = default;

 private:
  int64_t queries_ = 0;
  Range keys_;
  int64_t prefix_ = 0;
  double position_ = 0;
  // Query 0's window before it is clipped to the keys.
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

}  // namespace splitcore
