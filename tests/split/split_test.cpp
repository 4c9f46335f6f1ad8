#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <vector>

#include "splitcore/splitcore.h"

#include "support/each_set.h"

namespace splitcore {
namespace {

using Bytes = std::vector<uint8_t>;
using Sizes = std::vector<int64_t>;

class BackwardExecutor final : public Executor {
 public:
  int concurrency() const override { return 3; }
  void run(int count, const std::function<void(int)>& task) override {
    ++runs;
    while (count > 0) task(--count);
  }

  int runs = 0;
};

// Splits a random matrix by columns, and compares each piece with the input. Every buffer has its
// exact size, so that a sanitiser sees any access past its end.
void expect_columns_split(int64_t rows, const Sizes& sizes, int64_t element_bytes, bool transposed,
                          Executor* executor = nullptr) {
  const int64_t columns = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  const Sizes shape{rows, columns};
  const Sizes strides = transposed ? Sizes{element_bytes, rows * element_bytes}
                                   : Sizes{columns * element_bytes, element_bytes};
  Bytes x(rows * columns * element_bytes);
  std::ranges::generate(x, std::minstd_rand(rows));

  std::vector<Bytes> pieces(sizes.size());
  std::vector<Sizes> shapes(sizes.size());
  std::vector<MutableRawView> out;
  for (size_t index = 0; index < sizes.size(); ++index) {
    pieces[index].resize(rows * sizes[index] * element_bytes);
    shapes[index] = {rows, sizes[index]};
    out.push_back({pieces[index].data(), element_bytes, shapes[index]});
  }
  const SplitPlan plan(shape, element_bytes, {.sizes = sizes, .axis = -1}, /*workers=*/4);
  plan.run(RawView{x.data(), element_bytes, shape, strides}, out, executor);

  int64_t first = 0;
  for (size_t index = 0; index < sizes.size(); first += sizes[index++]) {
    const uint8_t* got = pieces[index].data();
    bool same = true;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = first; column < first + sizes[index]; ++column, got += element_bytes) {
        const uint8_t* const wanted = &x[row * strides[0] + column * strides[1]];
        same = same && std::equal(got, got + element_bytes, wanted);
      }
    }
    ASSERT_TRUE(same) << "piece " << index << " of " << plan.to_string();
  }
}

using SplitOnEachIsa = test::OnEachSet;

TEST_P(SplitOnEachIsa, CopiesPiecesOfAnyWidthAndElementSize) {
  Sizes every_width(70);
  std::iota(every_width.begin(), every_width.end(), 0);
  for (const Sizes& sizes : {Sizes{1, 1}, Sizes{1, 1, 1}, Sizes{1, 1, 1, 1}, Sizes{3, 0, 1},
                             Sizes{0, 9}, Sizes{300, 257}, Sizes{1, 2100, 5}, every_width}) {
    for (const int64_t element_bytes : {1, 2, 3, 4, 8, 16}) {
      const int64_t many_rows = sizes.size() < 5 && sizes[1] < 10 ? 4099 : 67;
      for (const int64_t rows : {int64_t{0}, int64_t{1}, int64_t{5}, many_rows}) {
        expect_columns_split(rows, sizes, element_bytes, /*transposed=*/false);
        expect_columns_split(rows, sizes, element_bytes, /*transposed=*/true);
      }
    }
  }
}

TEST_P(SplitOnEachIsa, CopiesMoreThanTheCacheHolds) {
  expect_columns_split(3001, {301, 1, 77}, 15, /*transposed=*/false);
  expect_columns_split(30'001, {1, 2, 30, 5}, 15, /*transposed=*/false);
}

INSTANTIATE_TEST_SUITE_P(Sets, SplitOnEachIsa, test::OnEachSet::all(), test::OnEachSet::name);

TEST(Split, UsesTheCallersExecutorUnlessTheInputIsSmall) {
  BackwardExecutor executor;
  expect_columns_split(9, {3, 5}, 4, /*transposed=*/false, &executor);
  EXPECT_EQ(executor.runs, 0);
  expect_columns_split(20'000, {3, 5}, 4, /*transposed=*/true, &executor);
  EXPECT_EQ(executor.runs, 1);
}

TEST(Split, TakesTensorViews) {
  const std::array<float, 6> x{0, 1, 2, 3, 4, 5};
  std::array<float, 2> left{};
  std::array<float, 4> right{};
  const std::array out{MutableTensorView(left.data(), DType::kFloat32, {2, 1}),
                       MutableTensorView(right.data(), DType::kFloat32, {2, 2})};
  split(TensorView(&x[3], DType::kFloat32, {2, 3}, {-3, 1}), {.sizes = {1, -1}, .axis = 1}, out);
  EXPECT_EQ(left, (std::array<float, 2>{3, 0}));
  EXPECT_EQ(right, (std::array<float, 4>{4, 5, 1, 2}));
}

TEST(Split, RefusesBadCuts) {
  for (const Cuts& cuts :
       {Cuts{.sizes = {-1, -1}}, Cuts{.sizes = {6, -2}}, Cuts{.sizes = {1, 2}},
        Cuts{.sizes = {INT64_MAX, INT64_MAX, 6}}, Cuts{}, Cuts{.pieces = 3}, Cuts{.pieces = 0},
        Cuts{.sizes = {4}, .pieces = 1}, Cuts{.pieces = 2, .axis = INT64_MIN}}) {
    EXPECT_THROW(SplitPlan({4}, 4, cuts), Error);
  }
}

TEST(Split, RefusesBadArraysWithNothingWritten) {
  std::array<float, 4> x{1, 2, 3, 4};
  std::array<float, 4> memory{};
  const SplitPlan plan({4}, sizeof(float), {.pieces = 2});
  const TensorView input(x.data(), DType::kFloat32, {4});
  const MutableTensorView first(memory.data(), DType::kFloat32, {2});
  for (const MutableTensorView& second : {MutableTensorView(&memory[2], DType::kInt32, {2}),
                                          MutableTensorView(&memory[2], DType::kFloat32, {1}),
                                          MutableTensorView(&memory[3], DType::kFloat32, {2}, {-1}),
                                          MutableTensorView(&memory[1], DType::kFloat32, {2}),
                                          MutableTensorView(&x[2], DType::kFloat32, {2}),
                                          MutableTensorView(nullptr, DType::kFloat32, {2})}) {
    EXPECT_THROW(plan.run(input, std::array{first, second}), Error);
  }
  const Sizes shape{4};
  const Sizes far{INT64_MIN};
  EXPECT_THROW(plan.run(RawView{x.data(), sizeof(float), shape, far}, {}), Error);
  EXPECT_EQ(memory, (std::array<float, 4>{}));
}

}  // namespace
}  // namespace splitcore
