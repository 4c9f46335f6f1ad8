#pragma once

#include <cstdint>

#include "attention/geometry/sequence.h"

namespace splitcore {

// The keys that a block mask keeps for some rows of one sequence. The planner, the CPU and the GPU
// all use this code.
//
// It views the mask's bits for those rows: a few heads by a few rows of blocks, each with one bit
// for each column of blocks. A key counts as kept if any of them keeps it. Neighbouring blocks join
// into runs, which are found by scanning the bits, so no list of runs is ever stored.
//
// A default object stands for no block mask, and keeps every key. All ranges of keys that are
// passed to it must lie within the sequence.
class KeptKeys {
 public:
  static constexpr int kWordBits = 64;

  // One axis of the viewed bits.
  struct Axis {
    int64_t count = 1;
    int64_t stride_words = 0;
  };

  // Which column of blocks a key falls in.
  struct Columns {
    int64_t block_keys = 1;
    DenseMaskIndex index;
    int64_t kv_start = 0;
  };

  KeptKeys() = default;
  SPLITCORE_HOST_DEVICE KeptKeys(const uint64_t* words, Axis heads, Axis rows, Columns columns)
      : words_(words), heads_(heads), rows_(rows), columns_(columns) {}

  // True if all the rows lie in one row of blocks, and so keep the same keys.
  SPLITCORE_HOST_DEVICE bool is_one_row() const { return heads_.count == 1 && rows_.count == 1; }

  // The first consecutive kept keys in `keys`. The result is empty if there are none.
  SPLITCORE_HOST_DEVICE Range first_run(Range keys) const {
    if (words_ == nullptr) return keys;
    const int64_t begin = find<Wanted::kKept>(keys);
    return {begin, find<Wanted::kHidden>({begin, keys.end})};
  }

  // Does what `KeySet::run_from` does, for those keys of `set` that are kept.
  SPLITCORE_HOST_DEVICE Range run_from(const KeySet& set, int64_t key, int64_t most_keys,
                                       int64_t seam) const {
    if (words_ == nullptr) return set.run_from(key, most_keys, seam);
    while (true) {
      const Range rest = set.run_from(key, set.size(), seam);
      if (rest.empty()) return {};
      key = find<Wanted::kKept>(rest);
      if (key < rest.end) {
        return {key, find<Wanted::kHidden>({key, smaller(rest.end, key + most_keys)})};
      }
    }
  }

  // True if every row keeps all of `keys`.
  SPLITCORE_HOST_DEVICE bool all_keep(Range keys) const {
    return words_ == nullptr || find<Wanted::kHiddenFromSome>(keys) == keys.end;
  }

  // True if the rows agree on which of `keys` they keep.
  bool agree_on(Range keys) const { return find<Wanted::kKeptByOnlySome>(keys) == keys.end; }

  // True if any key of `set` is kept.
  bool keeps_any(const KeySet& set) const { return !run_from(set, 0, 1, 0).empty(); }

  // Calls visit(run) for each run of kept keys in `keys`, in order.
  template <class Visit>
  void for_each_run(Range keys, const Visit& visit) const {
    for (Range run = first_run(keys); !run.empty(); run = first_run({run.end, keys.end})) {
      visit(run);
    }
  }

  // Shortens `keys` at both ends, to its first and last key that are kept.
  Range trim(Range keys) const {
    Range trimmed;
    for_each_run(keys, [&](Range run) { trimmed = hull(trimmed, run); });
    return trimmed;
  }

  // How many keys of a set are kept, and how many runs they form.
  struct Count {
    int64_t keys = 0;
    int64_t runs = 0;
  };
  Count count(const KeySet& set) const;

 private:
  // The kinds of column that `find` can look for.
  enum class Wanted : uint8_t { kKept, kHidden, kHiddenFromSome, kKeptByOnlySome };

  // Word `index` of the bits, with a bit set for each column of the wanted kind.
  template <Wanted kWanted>
  SPLITCORE_HOST_DEVICE uint64_t word(int64_t index) const {
    uint64_t by_any = 0;
    uint64_t by_all = ~uint64_t{0};
    SPLITCORE_ROLLED_ON_GPU
    for (int64_t head = 0; head < heads_.count; ++head) {
      SPLITCORE_ROLLED_ON_GPU
      for (int64_t row = 0; row < rows_.count; ++row) {
        const uint64_t bits = words_[head * heads_.stride_words + row * rows_.stride_words + index];
        by_any |= bits;
        by_all &= bits;
      }
    }
    if (kWanted == Wanted::kKept) return by_any;
    if (kWanted == Wanted::kHidden) return ~by_any;
    return kWanted == Wanted::kHiddenFromSome ? ~by_all : by_any & ~by_all;
  }

  // The first of `keys`, as far as they lie on one side of the shared prefix's end. Left padding
  // shifts the columns of the keys after that end, and not of those before it.
  SPLITCORE_HOST_DEVICE Range first_side(Range keys) const {
    const int64_t seam = columns_.index.shared_keys;
    return {keys.begin, keys.begin < seam ? smaller(keys.end, seam) : keys.end};
  }

  // Where the keys of one side lie on the key axis of the mask.
  SPLITCORE_HOST_DEVICE Range places_of(Range side) const {
    const int64_t first = columns_.index.column(side.begin, columns_.kv_start);
    return {first, first + side.size()};
  }

  // The first of `keys` that falls in a column of the wanted kind, or else `keys.end`.
  template <Wanted kWanted>
  SPLITCORE_HOST_DEVICE int64_t find(Range keys) const {
    for (; !keys.empty(); keys.begin = first_side(keys).end) {
      const Range places = places_of(first_side(keys));
      const int64_t size = columns_.block_keys;
      for (int64_t column = places.begin / size; column * size < places.end;
           column = round_up(column + 1, kWordBits)) {
        const uint64_t bits = word<kWanted>(column / kWordBits) >> column % kWordBits;
        if (bits == 0) continue;
        const int64_t place = larger((column + lowest_set_bit(bits)) * size, places.begin);
        if (place < places.end) return keys.begin + (place - places.begin);
      }
    }
    return keys.end;
  }

  void add_places(Range places, Count& count) const;

  const uint64_t* words_ = nullptr;
  Axis heads_;
  Axis rows_;
  Columns columns_;
};

}  // namespace splitcore
