#include <gtest/gtest.h>

#include <algorithm>

#include "support/each_set.h"
#include "support/random.h"
#include "support/tensor.h"

namespace splitcore::test {
namespace {

class SelectBlocksOnEachIsa : public OnEachSet {};

// The keys of one block match every query, and the sizes leave a rest in every loop.
TEST_P(SelectBlocksOnEachIsa, KeepsTheFirstTheDiagonalAndTheMatchingBlock) {
  constexpr int64_t kTokens = 401;
  constexpr int64_t kBlockTokens = 3;
  constexpr int64_t kMatch = 17;
  Tensor q(DType::kFloat32, {1, 2, kTokens, 5});
  Tensor k(DType::kFloat32, {1, 1, kTokens, 5});
  std::ranges::fill(q.all<float>(), 1);
  std::fill_n(k.row(0, 0, kMatch * kBlockTokens), kBlockTokens * 5, 10);
  const SelectOptions options{
      .block_size = {kBlockTokens, kBlockTokens}, .keep_mass = 1e-6, .mask = Mask::causal()};
  const Dims shape = selected_blocks_shape(q.view(), k.view(), options);
  ASSERT_EQ(shape, (Dims{1, 2, 134, 134}));

  // The result is written transposed, to test its strides.
  Tensor blocks(DType::kBool, shape);
  MutableTensorView transposed = blocks.view();
  std::swap(transposed.strides[2], transposed.strides[3]);
  select_blocks(q.view(), k.view(), transposed, options);
  for (int64_t row = 0; row < shape[2]; ++row) {
    for (int64_t column = 0; column < shape[3]; ++column) {
      const bool expected = column == 0 || column == row || (column == kMatch && column < row);
      ASSERT_EQ(blocks.row<bool>(0, 1, column)[row], expected) << row << ", " << column;
    }
  }
}

TEST_P(SelectBlocksOnEachIsa, AFullMassKeepsExactlyTheVisibleBlocks) {
  Random random(0);
  for (int trial = 0; trial < 10; ++trial) {
    const int64_t queries = random.between(1, 60);
    const int64_t keys = random.between(1, 150);
    Tensor q(DType::kBFloat16, {1, 1, queries, 9});
    Tensor k(DType::kBFloat16, {1, 1, keys, 9});
    Tensor keep(DType::kBool, {1, 1, queries, keys});
    SelectOptions options{.block_size = {random.between(1, 9), random.between(1, 9)},
                          .keep_mass = 1,
                          .mask = random.mask(keys)};
    const bool has_keep = trial % 2 == 1;
    for (bool& flag : keep.all<bool>()) flag = !has_keep || random.one_in(9);
    if (has_keep) options.mask.keep = keep.view();
    Tensor blocks(DType::kBool, selected_blocks_shape(q.view(), k.view(), options));
    select_blocks(q.view(), k.view(), blocks.view(), options);

    Tensor expected(DType::kBool, blocks.shape());
    for (int64_t query = 0; query < queries; ++query) {
      bool* const row = expected.row<bool>(0, 0, query / options.block_size.queries);
      for (int64_t key = 0; key < keys; ++key) {
        row[key / options.block_size.keys] |=
            keep.row<bool>(0, 0, query)[key] && sees(options.mask, queries, keys, query, key);
      }
    }
    ASSERT_TRUE(std::ranges::equal(blocks.all<bool>(), expected.all<bool>())) << trial;
  }
}

INSTANTIATE_TEST_SUITE_P(Sets, SelectBlocksOnEachIsa, OnEachSet::all(), OnEachSet::name);

TEST(SelectBlocksErrors, RefusesABadResultAndTensorsOnAGpu) {
  Tensor x(DType::kFloat32, {1, 1, 200, 4});
  Tensor blocks(DType::kBool, {1, 1, 2, 2});
  Tensor too_small(DType::kBool, {1, 1, 2, 1});
  const MutableTensorView overlapping(x.view().data, DType::kBool, blocks.shape());
  TensorView on_gpu = x.view();
  on_gpu.device = Device::kCuda;
  EXPECT_THROW(select_blocks(x.view(), x.view(), too_small.view()), Error);
  EXPECT_THROW(select_blocks(x.view(), x.view(), overlapping), Error);
  EXPECT_THROW(select_blocks(on_gpu, on_gpu, blocks.view()), Error);
  EXPECT_THROW(select_blocks(x.view(), on_gpu, blocks.view()), Error);
}

}  // namespace
}  // namespace splitcore::test
