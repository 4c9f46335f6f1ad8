// Tests that a planned run with a workspace allocates nothing. The file replaces the global
// `operator new` with one that counts its calls.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <vector>

#include "splitcore/splitcore.h"

namespace {
std::atomic<int> allocations = 0;
}

// These operators must not be inlined, or g++ 12 warns that memory from `new` is passed to `free`.
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace splitcore {
namespace {

TEST(Plan, RunsWithoutAllocatingWhenGivenAWorkspace) {
  constexpr int64_t kKeys = 4000;
  constexpr int64_t kWidth = 32;
  const std::vector<float> ones(kKeys * kWidth, 1);
  const auto ones_of = [&](int64_t batch, int64_t heads, int64_t tokens) {
    return TensorView(ones.data(), DType::kFloat32, {batch, heads, tokens, kWidth},
                      {0, 0, kWidth, 1});
  };
  const std::vector<int32_t> pages(size_t{3} * kKeys / 16);
  const Inputs inputs{.q = ones_of(3, 4, 40),
                      .k = ones_of(1, 1, 16),
                      .v = ones_of(1, 1, 16),
                      .page_table = TensorView(pages.data(), DType::kInt32, {3, kKeys / 16}),
                      .shared_prefix = SharedPrefix{ones_of(1, 1, 500), ones_of(1, 1, 500)}};
  std::vector<float> out(size_t{3} * 4 * 40 * kWidth);
  const Outputs outputs{{out.data(), DType::kFloat32, output_shape(inputs)}};

  const int before_planning = allocations;
  const Plan plan({.q_lens = {1, 1, 40},
                   .kv_lens = {kKeys, 7, kKeys},
                   .q_heads = 4,
                   .kv_heads = 1,
                   .head_dim = kWidth,
                   .mask = Mask::causal(),
                   .shared_prefix_len = 500},
                  {.workers = 8});
  std::vector<std::byte> workspace(plan.workspace_bytes());
  get_num_threads();  // Reads the cgroup's files, once in a process.
  const int before_running = allocations;
  plan.run(inputs, outputs, {.workspace = workspace});
  const int after_running = allocations;

  EXPECT_GT(before_running, before_planning);
  EXPECT_EQ(after_running, before_running);
  EXPECT_FLOAT_EQ(out.back(), 1);
}

}  // namespace
}  // namespace splitcore
