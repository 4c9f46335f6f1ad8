#include "core/pages.h"

#include <gtest/gtest.h>

#include <utility>
#include <vector>

namespace splitcore {
namespace {

std::vector<std::pair<int64_t, int64_t>> slots_of(const SlotRuns& view) {
  std::vector<std::pair<int64_t, int64_t>> slots;
  view.for_each([&](SlotRun run) {
    for (int index = 0; index < run.count; ++index)
      slots.emplace_back(run.outer, run.first_slot + index);
  });
  return slots;
}

TEST(SlotRuns, EveryPartOfAViewHasThatPartOfItsSlots) {
  const SlotRun runs[] = {{7, 2, 2}, {3, 0, 4}, {9, 0, 1}, {0, 0, 3}};
  const SlotRuns all{runs, 10};
  const auto expected = slots_of(all);
  ASSERT_EQ(expected.size(), 10);
  for (int begin = 0; begin < 10; ++begin) {
    for (int end = begin + 1; end <= 10; ++end) {
      const SlotRuns part = all.after(begin).first(end - begin);
      EXPECT_EQ(slots_of(part),
                decltype(expected)(expected.begin() + begin, expected.begin() + end));
      EXPECT_EQ(part.is_one_run(), expected[begin].first == expected[end - 1].first);
    }
  }
  EXPECT_EQ(all.after(10).count, 0);
  EXPECT_EQ(all.first(11).count, 10);
}

}  // namespace
}  // namespace splitcore
