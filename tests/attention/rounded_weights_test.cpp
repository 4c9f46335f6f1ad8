// Calls whose weights some instruction sets round: to bfloat16 if a call is bfloat16 throughout,
// and to 8 bits with Compute::kInt8.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "ascend/attention.h"
#include "support/each_set.h"
#include "support/random.h"
#include "support/tensor.h"

namespace splitcore {
namespace {

using test::Random;
using test::Tensor;

using BFloat16OnEachIsa = test::OnEachSet;

uint16_t truncated(float value) { return std::bit_cast<uint32_t>(value) >> 16; }
float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

Tensor normal(Random& random, const Dims& shape, float deviation = 1) {
  Tensor tensor(DType::kBFloat16, shape);
  for (uint16_t& bits : tensor.all<uint16_t>()) bits = truncated(deviation * random.normal());
  return tensor;
}

// Tokens [first, end) of a tensor of one sequence.
MutableTensorView tokens_of(Tensor& tensor, int64_t first, int64_t end) {
  const Dims& shape = tensor.shape();
  return {tensor.row<uint16_t>(0, 0, first),
          DType::kBFloat16,
          {1, shape[1], end - first, shape[3]},
          {0, shape[2] * shape[3], shape[3], 1}};
}

// Attends causally from the tokens of q, which are the last of the sequence, `chunk` at a time.
Tensor attend_in_chunks(Tensor& q, Tensor& k, Tensor& v, int64_t chunk, int workers) {
  Tensor out(DType::kBFloat16, q.shape());
  const int64_t queries = q.shape()[2];
  for (int64_t first = 0; first < queries; first += chunk) {
    const int64_t end = std::min(first + chunk, queries);
    const int64_t keys = k.shape()[2] - queries + end;
    Problem problem;
    problem.q_lens = {end - first};
    problem.kv_lens = {keys};
    problem.q_heads = q.shape()[1];
    problem.kv_heads = 1;
    problem.head_dim = q.shape()[3];
    problem.dtype = DType::kBFloat16;
    problem.mask.right = 0;
    Plan(problem, {Device::kCpu, workers})
        .run({tokens_of(q, first, end), tokens_of(k, 0, keys), tokens_of(v, 0, keys)},
             {tokens_of(out, first, end)});
  }
  return out;
}

TEST_P(BFloat16OnEachIsa, APromptGivesTheSameOutputsWholeOrInChunks) {
  int64_t outputs = 0;
  int64_t differing = 0;
  for (int seed = 0; seed < 8; ++seed) {
    Random random(seed);
    const auto heads = random.pick<int64_t>({1, 2, 4});
    const auto width = random.pick<int64_t>({40, 64, 128});
    const int64_t queries = 100 / heads;
    const int64_t keys = queries + (seed % 4 == 0 ? 1500 : random.between(0, 300));
    Tensor q = normal(random, {1, heads, queries, width}, random.pick({1.0F, 3.0F}));
    Tensor k = normal(random, {1, 1, keys, width});
    Tensor v = normal(random, {1, 1, keys, width});
    Tensor whole = attend_in_chunks(q, k, v, queries, 1);
    for (const int64_t chunk : {int64_t{1}, random.between(2, queries)}) {
      Tensor chunked = attend_in_chunks(q, k, v, chunk, random.pick({1, 2, 7}));
      const std::span expected = whole.all<uint16_t>();
      for (size_t i = 0; i < expected.size(); ++i, ++outputs) {
        differing += chunked.all<uint16_t>()[i] != expected[i] ? 1 : 0;
      }
    }
  }
  EXPECT_LT(differing, outputs / 200);
}

// With a query of 0, the scores are the bias.
struct BiasedRows {
  static constexpr int64_t kKeys = 300;
  static constexpr int64_t kWidth = 32;

  explicit BiasedRows(int64_t rows)
      : q(DType::kBFloat16, {1, 1, rows, kWidth}),
        out(DType::kBFloat16, q.shape()),
        lse(DType::kFloat32, {1, 1, rows}) {}

  void attend() {
    attention({q.view(), k.view(), v.view()}, {out.view(), lse.view()},
              {.scoring = {.bias = bias.view()}});
  }

  Tensor q;
  Tensor k{DType::kBFloat16, {1, 1, kKeys, kWidth}};
  Tensor v{DType::kBFloat16, {1, 1, kKeys, kWidth}};
  Tensor bias{DType::kFloat32, {1, 1, 1, kKeys}};
  Tensor out;
  Tensor lse;
};

TEST_P(BFloat16OnEachIsa, RoundingChangesNeitherTheLseNorTheMeanOfEqualValues) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  constexpr uint16_t kValue = 0x3FFF;  // Just below 2, where a relative error shows soonest.
  for (const int64_t rows : {1, 100}) {
    // The scores rise from strip to strip. Near 2^16, the kernels change how they scale weights.
    for (const float level : {0.3F, -70.0F, 65'530.0F, -65'542.0F, 1e9F, kLargest, -kLargest}) {
      SCOPED_TRACE(level);
      BiasedRows call(rows);
      std::ranges::fill(call.v.all<uint16_t>(), kValue);
      double sum = 0;
      for (float rise = 0; float& score : call.bias.all<float>()) {
        score = level + std::floor(rise += 0.03F);
        sum += std::exp(double{score} - level);
      }
      call.attend();
      for (const uint16_t bits : call.out.all<uint16_t>()) ASSERT_EQ(bits, kValue);
      // Without a fused multiply-add, the kernels round score * log2(e) to float32.
      const double tolerance = 5e-6 + std::abs(level) * 0x1p-22;
      for (const float lse : call.lse.all<float>()) {
        ASSERT_NEAR(lse, level + std::log(sum), tolerance);
      }
    }
  }
}

TEST_P(BFloat16OnEachIsa, RoundingKeepsANanWhoseBitsAreAllSet) {
  for (const int64_t rows : {1, 100}) {
    BiasedRows call(rows);
    call.bias.all<uint32_t>()[7] = 0x7FFFFFFF;
    call.attend();
    for (const uint16_t bits : call.out.all<uint16_t>()) ASSERT_TRUE(std::isnan(widened(bits)));
  }
}

TEST_P(BFloat16OnEachIsa, ADotProductOverflowsOnlyIfItsScoreDoes) {
  for (const int64_t rows : {1, 100}) {
    BiasedRows call(rows);
    std::ranges::fill(call.q.all<uint16_t>(), truncated(0x1p62F));
    std::fill_n(call.k.row<uint16_t>(0, 0, 7), BiasedRows::kWidth, truncated(0x1p62F));
    std::fill_n(call.v.row<uint16_t>(0, 0, 7), BiasedRows::kWidth, truncated(3));
    call.attend();
    for (const uint16_t bits : call.out.all<uint16_t>()) ASSERT_EQ(widened(bits), 3);
  }
}

TEST_P(BFloat16OnEachIsa, NeitherStridesNorAHiddenNanChangeABit) {
  for (const int64_t queries : {2, 100}) {
    for (const int64_t width : {34, 45, 64}) {
      constexpr int64_t kKeys = 200;
      Random random(width);
      Tensor q = normal(random, {1, 1, queries, width});
      Tensor dense = normal(random, {1, 1, kKeys, width});
      Tensor spread(DType::kBFloat16, {1, 1, kKeys, 2 * width});
      for (size_t i = 0; i < dense.all<uint16_t>().size(); ++i) {
        spread.all<uint16_t>()[2 * i] = dense.all<uint16_t>()[i];
      }
      // Returns the outputs of all queries but the last, which alone sees the last key.
      const auto attend = [&](const TensorView& kv) {
        Tensor out(DType::kBFloat16, q.shape());
        attention({q.view(), kv, kv}, {out.view()}, {.mask = {.right = 0}});
        return std::vector(out.row<uint16_t>(0, 0, 0), out.row<uint16_t>(0, 0, queries - 1));
      };
      const std::vector expected = attend(dense.view());
      EXPECT_EQ(attend({spread.view().data, DType::kBFloat16, dense.shape(), {0, 0, 2 * width, 2}}),
                expected);
      dense.all<uint16_t>().back() = truncated(NAN);
      EXPECT_EQ(attend(dense.view()), expected);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Sets, BFloat16OnEachIsa, test::OnEachSet::all(), test::OnEachSet::name);

using Int8OnEachIsa = test::OnEachSet;

// The scores are the bias. V is 0 for the sinks, and 1 for the other keys.
TEST_P(Int8OnEachIsa, SmallWeightsBesideAttentionSinksAreKept) {
  constexpr int64_t kKeys = 128;
  for (const int sinks : {1, 4}) {
    for (const float lead : {5.0F, 8.0F}) {
      Tensor q(DType::kFloat32, {1, 1, 96, 16});
      Tensor k(DType::kFloat32, {1, 1, kKeys, 16});
      Tensor v(DType::kFloat32, {1, 1, kKeys, 1});
      Tensor bias(DType::kFloat32, {1, 1, 1, kKeys});
      Tensor out(DType::kFloat32, {1, 1, 96, 1});
      Random random(sinks);
      double others = 0;
      for (int key = 0; key < kKeys; ++key) {
        const float score = bias.all<float>()[key] = key < sinks ? lead : random.normal();
        v.all<float>()[key] = key < sinks ? 0 : 1;
        others += key < sinks ? 0 : std::exp(score);
      }
      attention({q.view(), k.view(), v.view()}, {out.view()},
                {.scoring = {.bias = bias.view(), .compute = Compute::kInt8}});
      const double expected = others / (others + sinks * std::exp(double{lead}));
      for (const float mean : out.all<float>()) ASSERT_NEAR(mean, expected, expected / 100);
    }
  }
}

// The scores are the bias, and V is 1. Ascend's rounding turns the first key's weight of 1 into 4,
// and the others' weights of exp(-3) into 0.
TEST_P(Int8OnEachIsa, AscendsRoundingOfTheWeightsStillApplies) {
  constexpr int64_t kRows = 96;
  constexpr int64_t kKeys = 64;
  Tensor q(DType::kFloat32, {1, 1, kRows, 16});
  Tensor k(DType::kFloat32, {1, 1, kKeys, 16});
  Tensor v(DType::kFloat32, {1, 1, kKeys, 1});
  Tensor bias(DType::kFloat32, {1, 1, 1, kKeys});
  Tensor out(DType::kFloat32, {1, 1, kRows, 1});
  Tensor row_max(DType::kFloat32, {1, 1, kRows});
  std::ranges::fill(v.all<float>(), 1.0F);
  std::ranges::fill(bias.all<float>().subspan(1), -3.0F);
  ascend::attention({q.view(), k.view(), v.view()}, {out.view()},
                    {.scoring = {.bias = bias.view(), .compute = Compute::kInt8}},
                    {.row_max = row_max.view(), .weight_scale = 4});
  const double expected = 4 / (1 + (kKeys - 1) * std::exp(-3.0));
  for (const float mean : out.all<float>()) ASSERT_NEAR(mean, expected, expected / 100);
}

INSTANTIATE_TEST_SUITE_P(Sets, Int8OnEachIsa, test::OnEachSet::all(), test::OnEachSet::name);

}  // namespace
}  // namespace splitcore
