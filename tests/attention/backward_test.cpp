// Checks backward passes with random combinations of options against a float64 reference. Under the
// sanitizers, these tests also check every backward kernel's memory accesses.
#include <gtest/gtest.h>

#include "attention/kernels/kernel_table.h"
#include "support/each_set.h"
#include "support/random_backward.h"

namespace splitcore {
namespace {

using BackwardOnEachIsa = test::OnEachSet;

void check_random_passes(DType dtype, int count) {
  for (int seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    test::RandomBackward(seed, dtype).run_and_check();
  }
}

TEST_P(BackwardOnEachIsa, Float32MatchesFloat64) { check_random_passes(DType::kFloat32, 60); }

TEST_P(BackwardOnEachIsa, BFloat16MatchesFloat64) {
  check_random_passes(DType::kBFloat16, active_set().attention->bfloat16 != nullptr ? 40 : 8);
}

INSTANTIATE_TEST_SUITE_P(Sets, BackwardOnEachIsa, test::OnEachSet::all(), test::OnEachSet::name);

TEST(Backward, RefusesWhatOnlyCppCanAskAndWritesNothing) {
  test::Tensor x(DType::kFloat32, {1, 1, 2, 2});
  test::Tensor lse(DType::kFloat32, {1, 1, 2});
  test::Tensor d_q(DType::kFloat32, x.shape());
  d_q.all<float>()[0] = 7;
  const auto error_with = [&](const Gradients& gradients, const AttentionOptions& options = {}) {
    try {
      attention_backward({x.view(), x.view(), x.view()}, {x.view(), lse.view()}, {x.view()},
                         gradients, options);
    } catch (const Error& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  EXPECT_TRUE(error_with({.q = d_q.view(), .k = lse.view()}).starts_with("gradients.k has shape"));
  EXPECT_TRUE(error_with({.q = d_q.view(), .v = d_q.view()}).starts_with("gradients.v overlaps"));
  EXPECT_TRUE(error_with({.q = d_q.view(), .k = x.view()}).starts_with("gradients.k overlaps"));
  EXPECT_TRUE(
      error_with({.q = d_q.view(), .bias = lse.view()}).starts_with("gradients.bias is given"));
  EXPECT_TRUE(error_with({.q = d_q.view()}, {.scoring = {.compute = Compute::kInt8}})
                  .starts_with("compute is"));
  EXPECT_EQ(d_q.all<float>()[0], 7);
}

}  // namespace
}  // namespace splitcore
