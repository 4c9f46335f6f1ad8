// Works out which keys a mask's band and prefix show to which queries, and cuts those keys into
// tiles. The planner, the CPU and the GPU all use this code.
//
// The band is the diagonal stripe of the score matrix that `Mask::left` and `Mask::right` bound.
// One query's part of it is that query's window. The prefix is the first `Mask::prefix` keys, which
// every query sees; it is not the shared prefix. A `Band` holds both the stripe and the prefix, and
// in other files "the band" means both.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "splitcore/mask.h"

namespace splitcore {

inline int64_t value_for(const PerSequence& values, int64_t sequence) {
  const auto* one = std::get_if<int64_t>(&values);
  return one != nullptr ? *one : std::get<std::vector<int64_t>>(values)[sequence];
}

// A set of keys that consists of at most two ranges. In a set made by `of`, `prefix` is empty
// unless there is a gap between it and `window`.
struct KeySet {
  Range prefix;
  Range window;

  // The union of two ranges. `prefix` must not begin after `window` does.
  SPLITCORE_HOST_DEVICE static constexpr KeySet of(Range prefix, Range window) {
    if (prefix.empty() || window.empty() || window.begin <= prefix.end) {
      return {{}, hull(prefix, window)};
    }
    return {prefix, window};
  }

  // True if all of `keys` are in the set.
  SPLITCORE_HOST_DEVICE constexpr bool contains(Range keys) const {
    return window.contains(keys) || prefix.contains(keys);
  }

  // Shortens `keys` at both ends, to its first and last key that are in the set.
  constexpr Range trim(Range keys) const {
    return hull(intersect(keys, prefix), intersect(keys, window));
  }

  // The keys of the set that lie in `keys`.
  SPLITCORE_HOST_DEVICE constexpr KeySet within(Range keys) const {
    return of(intersect(prefix, keys), intersect(window, keys));
  }

  SPLITCORE_HOST_DEVICE constexpr int64_t size() const { return prefix.size() + window.size(); }

  // Numbers the set's keys from 0, skipping the gap, and returns those whose numbers are in
  // `places`.
  SPLITCORE_HOST_DEVICE constexpr KeySet slice(Range places) const {
    const int64_t shift = window.begin - prefix.size();
    return of(intersect(prefix, {prefix.begin + places.begin, prefix.begin + places.end}),
              intersect(window, {shift + places.begin, shift + places.end}));
  }

  // How many keys of the set come before `key`.
  constexpr int64_t count_before(int64_t key) const {
    return intersect(prefix, {0, key}).size() + intersect(window, {0, key}).size();
  }

  // How many tiles the set takes. Each of the two ranges is cut into tiles from its own first key.
  // So no tile is spent on hidden keys, and a shorter sequence never has more tiles.
  SPLITCORE_HOST_DEVICE constexpr int64_t tile_count(int64_t tile_keys) const {
    return ceil_div(prefix.size(), tile_keys) + ceil_div(window.size(), tile_keys);
  }

  // The keys of tile `index`. The last tile of each range may have fewer than `tile_keys`.
  SPLITCORE_HOST_DEVICE constexpr Range tile(int64_t index, int64_t tile_keys) const {
    const int64_t prefix_tiles = ceil_div(prefix.size(), tile_keys);
    const Range range = index < prefix_tiles ? prefix : window;
    const int64_t within = index < prefix_tiles ? index : index - prefix_tiles;
    const int64_t begin = range.begin + within * tile_keys;
    return {begin, smaller(begin + tile_keys, range.end)};
  }

  // The range from the first key of these tiles to their last, including any gap.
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

// The keys that some queries see: those seen by any of them, and those seen by all. Keys outside
// `by_any` can be skipped, and keys inside `by_all` need no masking by the band.
struct Coverage {
  KeySet by_any;
  KeySet by_all;
};

// The values of a mask's band and prefix fields for one sequence.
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

// The keys that a mask's band and prefix show to each query of one sequence, of known lengths.
class Band {
 public:
  Band() = default;
  Band(const Mask& mask, int64_t sequence, int64_t queries, int64_t keys)
      : Band(BandRule::of(mask, sequence), queries, keys) {}

  SPLITCORE_HOST_DEVICE Band(const BandRule& rule, int64_t queries, int64_t keys)
      : queries_(queries), keys_{0, keys}, prefix_(rule.prefix) {
    // 128 bits hold any sum of a mask's 64-bit fields without overflow.
    using Wide = __int128_t;
    const Wide position =
        Wide{rule.offset} + (rule.align == Align::kBottomRight ? keys - queries : 0);
    position_ = static_cast<double>(position);
    // Clamp an edge to [-queries, keys]. That changes no window, because an edge at or beyond those
    // limits lies outside the keys for every query.
    const auto clip = [&](Wide edge) {
      return static_cast<int64_t>(smaller<Wide>(larger<Wide>(edge, -queries), keys));
    };
    begin_ = rule.left == Mask::kUnbounded ? -queries : clip(position - rule.left);
    end_ = rule.right == Mask::kUnbounded ? keys : clip(position + rule.right + 1);
    if (end_ <= begin_) begin_ = end_ = -queries;
  }

  SPLITCORE_HOST_DEVICE int64_t queries() const { return queries_; }
  SPLITCORE_HOST_DEVICE Range keys() const { return keys_; }
  // The position of query 0 among the keys, which `Mask` calls p. ALiBi measures distances from it.
  SPLITCORE_HOST_DEVICE double position() const { return position_; }
  SPLITCORE_HOST_DEVICE Range prefix() const { return intersect(keys_, {0, prefix_}); }
  SPLITCORE_HOST_DEVICE Range window(int64_t query) const {
    return intersect(keys_, {begin_ + query, end_ + query});
  }
  // The keys that a tree mask covers: the last ones, as many as there are queries.
  SPLITCORE_HOST_DEVICE Range tree_keys() const { return {keys_.end - queries_, keys_.end}; }

  // The keys that these queries see. `queries` must not be empty. Each query's window is the
  // previous one's moved by one key, so the union of the windows has no gap.
  SPLITCORE_HOST_DEVICE Coverage coverage(Range queries) const {
    const int64_t first = queries.begin;
    const int64_t last = queries.end - 1;
    return {KeySet::of(prefix(), intersect(keys_, {begin_ + first, end_ + last})),
            KeySet::of(prefix(), intersect(keys_, {begin_ + last, end_ + first}))};
  }

  // The queries that see at least one of `keys`, which must be some of the sequence's keys.
  Range queries_seeing(Range keys) const {
    if (keys.begin < prefix_) return {0, queries_};
    return intersect({0, queries_}, {keys.begin - end_ + 1, keys.end - begin_});
  }

  // The same band without the keys before `key`. The other keys keep their numbers.
  SPLITCORE_HOST_DEVICE Band from_key(int64_t key) const {
    Band rest = *this;
    rest.keys_.begin = key;
    return rest;
  }

  // The rule that reproduces this band in a rectangle of the score matrix, when the rectangle is
  // run as a sequence of its own. The rectangle begins at this query and this key.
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
  // Query 0's window, before it is clipped to the keys. Query i's window is i keys later.
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

}  // namespace splitcore
