// Checks calls with random combinations of options against a float64 reference. Under the
// sanitizers, these tests also check every kernel's memory accesses.
#include <gtest/gtest.h>

#include <numeric>
#include <thread>

#include "attention/kernels/kernel_table.h"
#include "support/each_set.h"
#include "support/random_call.h"

namespace splitcore {
namespace {

using test::Products;
using test::Tensor;

using AttentionOnEachIsa = test::OnEachSet;

void check_random_calls(Products products, int count) {
  test::Machine cpu;
  for (int seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    test::RandomCall(seed, products).run_and_check(cpu);
  }
}

TEST_P(AttentionOnEachIsa, RandomCallsMatchFloat64) { check_random_calls(Products::kFloat32, 300); }

TEST_P(AttentionOnEachIsa, BFloat16PrefillMatchesFloat64) {
  check_random_calls(Products::kBFloat16, active_set().attention->bfloat16 != nullptr ? 40 : 3);
}

TEST_P(AttentionOnEachIsa, Int8PrefillIsNearFloat64) {
  check_random_calls(Products::kInt8, active_set().attention->int8 != nullptr ? 40 : 3);
}

TEST_P(AttentionOnEachIsa, DecodeFromSmallFloatsMatchesFloat64) {
  check_random_calls(Products::kSmallFloats,
                     active_set().attention->tabled_decode != nullptr ? 120 : 30);
}

INSTANTIATE_TEST_SUITE_P(Sets, AttentionOnEachIsa, test::OnEachSet::all(), test::OnEachSet::name);

// Runs the tasks backwards, each on a thread of its own, one at a time.
class SerialExecutor : public Executor {
 public:
  int concurrency() const override { return 6; }
  void run(int count, const std::function<void(int)>& task) override {
    for (int index = count - 1; index >= 0; --index) std::thread(task, index).join();
    tasks_run += count;
  }
  int tasks_run = 0;
};

TEST(Attention, RunsOnTheHostsExecutor) {
  constexpr int64_t kKeys = 50'000;
  Tensor q(DType::kFloat32, {1, 1, 1, 16});
  Tensor k(DType::kFloat32, {1, 1, kKeys, 16});
  Tensor v(DType::kFloat32, {1, 1, kKeys, 1});
  std::iota(v.all<float>().begin(), v.all<float>().end(), 0.0F);
  float mean = 0;
  SerialExecutor executor;
  attention({q.view(), k.view(), v.view()}, {{&mean, DType::kFloat32, {1, 1, 1, 1}}},
            {.executor = &executor});
  EXPECT_NEAR(mean, (kKeys - 1) / 2.0, 0.1);
  EXPECT_GE(executor.tasks_run, 6);
}

TEST(Attention, RefusesViewsThatOnlyCppCanMake) {
  std::array<float, 8> memory{};
  const TensorView good(memory.data(), DType::kFloat32, {1, 1, 2, 2});
  Tensor out(DType::kFloat32, good.shape);
  const auto error_with = [&](const TensorView& k) -> std::string {
    try {
      attention({good, k, good}, {out.view()});
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  };
  const auto* const odd_address = reinterpret_cast<const char*>(memory.data()) + 1;
  const int64_t huge = int64_t{1} << 62;
  EXPECT_TRUE(error_with({nullptr, good.dtype, good.shape}).starts_with("k has a null pointer"));
  EXPECT_TRUE(error_with({odd_address, good.dtype, good.shape}).starts_with("k is misaligned"));
  EXPECT_TRUE(error_with({good.data, good.dtype, {1, 1, -2, 2}}).ends_with("no negative size"));
  EXPECT_TRUE(error_with({good.data, good.dtype, good.shape, {1, 1}}).starts_with("k has strides"));
  EXPECT_TRUE(
      error_with({good.data, good.dtype, good.shape, {0, 0, huge, 1}}).ends_with("2^56 elements"));
  EXPECT_TRUE(error_with({good.data, good.dtype, good.shape, good.strides, Device::kCuda})
                  .starts_with("k is on a GPU; expected the CPU"));
}

}  // namespace
}  // namespace splitcore
