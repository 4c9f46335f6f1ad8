#include "attention/geometry/band.h"

#include <gtest/gtest.h>

#include "support/random.h"

namespace splitcore {
namespace {

TEST(Band, CoverageAndPairsMatchTheDefinition) {
  for (int seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const int64_t queries = random.between(1, 12);
    const int64_t keys = random.between(0, 24);
    const Mask mask = random.mask(16);
    const int64_t first_key = random.one_in(4) ? random.between(0, keys) : 0;
    const Band band = Band(mask, 0, queries, keys).from_key(first_key);
    const int64_t first = random.between(0, queries - 1);
    const Range rows{first, random.between(first + 1, queries)};
    const Coverage coverage = band.coverage(rows);

    int64_t pairs = 0;
    for (int64_t key = 0; key < keys; ++key) {
      int64_t viewers = 0;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        viewers += key >= first_key && test::sees(mask, queries, keys, row, key) ? 1 : 0;
      }
      ASSERT_EQ(coverage.by_any.contains({key, key + 1}), viewers > 0);
      ASSERT_EQ(coverage.by_all.contains({key, key + 1}), viewers == rows.size());
      pairs += viewers;
      ASSERT_EQ(band.pairs_before(rows, key + 1), pairs);
    }
  }
}

// A plan can run sequences shorter than the planned ones because of this property.
TEST(Band, AShorterSequenceNeverHasMoreTiles) {
  for (int seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const int64_t queries = random.between(1, 9);
    const Mask mask = random.mask(30);
    const Range rows{random.between(0, queries - 1), queries};
    const int64_t tile_keys = random.between(1, 8);
    const int64_t planned = random.between(0, 60);
    const auto tiles = [&](int64_t keys) {
      return Band(mask, 0, queries, keys).coverage(rows).by_any.tile_count(tile_keys);
    };
    for (int64_t keys = 0; keys < planned; ++keys) ASSERT_LE(tiles(keys), tiles(planned));
  }
}

}  // namespace
}  // namespace splitcore
