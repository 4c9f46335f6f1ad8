#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "support/tensor.h"

namespace splitcore::test {
namespace {

constexpr int64_t kPoolPages = 5;
constexpr int64_t kPoolPageSlots = 4;
constexpr int64_t kPoolHeads = 2;

// Writes packed tokens of width 1 to a pool of zeros. Head h of token t holds 2 * t + h + 1.
struct SlotWrite {
  explicit SlotWrite(const std::vector<int64_t>& places)
      : tokens(DType::kFloat32, {std::ssize(places), kPoolHeads, 1}),
        slots(DType::kInt64, {std::ssize(places)}) {
    std::iota(tokens.all<float>().begin(), tokens.all<float>().end(), 1.0F);
    std::ranges::copy(places, slots.all<int64_t>().begin());
  }

  void run() {
    write_kv(
        {k_pool.view(), v_pool.view()},
        {.k = tokens.view(), .v = tokens.view(), .layout = Layout::kThd, .slots = slots.view()});
  }

  Tensor tokens;
  Tensor slots;
  Tensor k_pool{DType::kFloat32, {kPoolPages, kPoolPageSlots, kPoolHeads, 1}};
  Tensor v_pool = k_pool;
};

TEST(WriteKv, EachTokenGoesToItsSlot) {
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    // A rotation leaves runs of slots that cross pages. Skipped tokens break some of them.
    std::vector<int64_t> places(kPoolPages * kPoolPageSlots);
    std::iota(places.begin(), places.end(), 0);
    std::rotate(places.begin(), places.begin() + round % std::ssize(places), places.end());
    if (round % 3 == 0) std::ranges::shuffle(places, random);
    for (int skips = round % 4; skips > 0; --skips) {
      places.insert(places.begin() + static_cast<int>(random() % places.size()), -skips);
    }
    places.resize(random() % (places.size() + 1));

    SlotWrite call(places);
    std::vector<float> expected(call.k_pool.all<float>().size());
    for (int64_t row = 0; row < std::ssize(places) * kPoolHeads; ++row) {
      const int64_t slot = places[row / kPoolHeads];
      if (slot >= 0) expected[slot * kPoolHeads + row % kPoolHeads] = static_cast<float>(row + 1);
    }
    call.run();
    EXPECT_TRUE(std::ranges::equal(call.k_pool.all<float>(), expected)) << round;
    EXPECT_TRUE(std::ranges::equal(call.v_pool.all<float>(), expected)) << round;
  }
}

TEST(WriteKv, BadSlotsAreRefusedBeforeAnythingIsWritten) {
  for (const int64_t last : {int64_t{1}, kPoolPages * kPoolPageSlots, INT64_MAX}) {
    SlotWrite call({0, 1, 2, last});
    EXPECT_THROW(call.run(), Error);
    EXPECT_TRUE(std::ranges::all_of(call.k_pool.all<float>(), [](float x) { return x == 0; }));
  }
}

}  // namespace
}  // namespace splitcore::test
