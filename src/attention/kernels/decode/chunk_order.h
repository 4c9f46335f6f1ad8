// The orders in which the decode kernels hold a chunk: two vectors' worth of a row's columns.
//
// Converting a chunk is cheapest if its columns may land out of order. The queries are then packed
// in the same order, and the sums of V are put back in order once for each strip. In each type
// here, column_at(place) is the column at that place of the two vectors laid end to end.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

constexpr int kChunkColumns = 2 * kLanes;

struct InOrder {
  static constexpr int column_at(int place) { return place; }
};

// The order that `interleave` leaves, if its operands were in the order `Before`.
template <class Before = InOrder>
struct InterleavedOrder {
  static constexpr int column_at(int place) {
    return Before::column_at(place % kLanes / 4 * 8 + place / kLanes * 4 + place % 4);
  }
};

// Every fourth column from column 0, then every fourth from column 1, and so on.
struct EveryFourthOrder {
  static constexpr int column_at(int place) {
    return place % (kChunkColumns / 4) * 4 + place / (kChunkColumns / 4);
  }
};

// Fills pairs[0] and pairs[1] with the 32-bit words (a[i], b[i]). The words are out of order,
// because x86 interleaves fastest within each 16 bytes: pairs[0] gets the first four elements of
// each 16 bytes, and pairs[1] the last four.
SPLITCORE_INLINE void interleave(TwoBits16Vec a, TwoBits16Vec b, BitsVec* pairs) {
  constexpr auto kSource = [](int at) { return at / 8 * 8 + at % 8 / 2 + at % 2 * kChunkColumns; };
  pairs[0] = __builtin_bit_cast(BitsVec, shuffle(a, b, kSource));
  pairs[1] = __builtin_bit_cast(BitsVec,
                                shuffle(a, b, [](int at) { return decltype(kSource){}(at) + 4; }));
}

// Rearranges a chunk, so that place p gets what was at place source(p).
template <class Source>
SPLITCORE_INLINE void rearrange(Vec* chunk, Source source) {
  const Vec first = shuffle(chunk[0], chunk[1], source);
  chunk[1] = shuffle(chunk[0], chunk[1], [](int place) { return Source{}(place + kLanes); });
  chunk[0] = first;
}

// Takes a chunk whose columns are in order, and puts them in `Order`.
template <class Order>
SPLITCORE_INLINE void put_in_order(Vec* chunk) {
  rearrange(chunk, [](int place) { return Order::column_at(place); });
}

// The reverse of `put_in_order`.
template <class Order>
SPLITCORE_INLINE void restore_order(Vec* chunk) {
  rearrange(chunk, [](int column) {
    int place = 0;
    while (Order::column_at(place) != column) ++place;
    return place;
  });
}

}  // namespace
}  // namespace splitcore
