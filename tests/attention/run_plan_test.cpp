// Tests how a plan of many workers runs, on executors that order their tasks in different ways.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "support/random.h"
#include "support/tensor.h"

namespace splitcore {
namespace {

enum class Order { kForwards, kBackwards, kAtOnce };

// Accepts a task for every worker, and runs the tasks one after another or each on its own thread.
class OrderedExecutor : public Executor {
 public:
  explicit OrderedExecutor(Order order) : order_(order) {}

  int concurrency() const override { return 4096; }
  void run(int count, const std::function<void(int)>& task) override {
    ++regions;
    before_tasks();
    std::vector<std::jthread> threads;
    for (int index = 0; index < count; ++index) {
      if (order_ == Order::kAtOnce) {
        threads.emplace_back(task, index);
      } else {
        task(order_ == Order::kForwards ? index : count - 1 - index);
      }
    }
  }

  int regions = 0;
  std::function<void()> before_tasks = [] {};

 private:
  Order order_;
};

// One step of decode with a single KV head, so that every worker has a part of the same row block.
class LongDecode : public testing::Test {
 protected:
  static constexpr int64_t kHeads = 8;
  static constexpr int64_t kKeys = 100'000;
  static constexpr int64_t kWidth = 24;

  LongDecode() {
    test::Random random(0);
    for (test::Tensor* tensor : {&q_, &k_, &v_}) {
      for (float& value : tensor->all<float>()) value = 2 * random.normal();
    }
  }

  // A plan for more keys than a run has, which makes every worker worth waking.
  static Plan plan_for(int workers, bool batch_invariant = false) {
    return Plan({.q_lens = {1},
                 .kv_lens = {100 * kKeys},
                 .q_heads = kHeads,
                 .kv_heads = 1,
                 .head_dim = kWidth,
                 .batch_invariant = batch_invariant},
                {.workers = workers});
  }

  std::vector<float> run(const Plan& plan, Executor& executor, int64_t keys = kKeys,
                         std::span<std::byte> workspace = {}) {
    std::vector<float> out(kHeads * kWidth, NAN);
    plan.run({q_.view(), k_.view(), v_.view()}, {{out.data(), DType::kFloat32, q_.shape()}},
             {.sequences = {.kv_lens = std::span<const int64_t>(&keys, 1)},
              .workspace = workspace,
              .executor = &executor});
    return out;
  }

  std::vector<double> reference(int64_t keys) {
    std::vector<double> out(kHeads * kWidth);
    for (int64_t head = 0; head < kHeads; ++head) {
      const std::span row(&out[head * kWidth], kWidth);
      double sum = 0;
      for (int64_t key = 0; key < keys; ++key) {
        double dot = 0;
        for (int64_t i = 0; i < kWidth; ++i)
          dot += 1.0 * q_.row(0, head, 0)[i] * k_.row(0, 0, key)[i];
        const double weight = std::exp(dot / std::sqrt(kWidth));
        for (int64_t i = 0; i < kWidth; ++i) row[i] += weight * v_.row(0, 0, key)[i];
        sum += weight;
      }
      for (double& value : row) value /= sum;
    }
    return out;
  }

 private:
  test::Tensor q_{DType::kFloat32, {1, kHeads, 1, kWidth}};
  test::Tensor k_{DType::kFloat32, {1, 1, kKeys, kWidth}};
  test::Tensor v_{DType::kFloat32, {1, 1, kKeys, kWidth}};
};

TEST_F(LongDecode, MergesInOneRegionWithTheSameBitsInAnyOrder) {
  // With 100 keys, most parts are empty.
  for (const int64_t keys : {kKeys, int64_t{100}}) {
    const std::vector<double> expected = reference(keys);
    for (const int workers : {2, 3, 5, 17, 64, 65, 257}) {
      SCOPED_TRACE(testing::Message() << keys << " keys, " << workers << " workers");
      const Plan plan = plan_for(workers);
      ASSERT_EQ(std::ssize(plan.worker_costs()), workers);
      OrderedExecutor forwards(Order::kForwards);
      const std::vector<float> out = run(plan, forwards, keys);
      EXPECT_EQ(forwards.regions, 1);
      for (size_t index = 0; index < out.size(); ++index)
        ASSERT_NEAR(out[index], expected[index], 5e-5);
      for (const Order order : {Order::kBackwards, Order::kAtOnce}) {
        OrderedExecutor other(order);
        EXPECT_EQ(run(plan, other, keys), out);
      }
    }
  }
}

TEST_F(LongDecode, BatchInvariantBitsDoNotDependOnTheWorkers) {
  OrderedExecutor executor(Order::kAtOnce);
  const std::vector<float> alone = run(plan_for(1, true), executor);
  for (const int workers : {2, 7, 100}) EXPECT_EQ(run(plan_for(workers, true), executor), alone);
  EXPECT_EQ(executor.regions, 3);
}

// Fresh memory, which can tell how much of it has been touched.
class FreshMemory {
 public:
  explicit FreshMemory(size_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    madvise(data_, bytes, MADV_NOHUGEPAGE);
  }
  ~FreshMemory() { munmap(data_, bytes_); }

  std::span<std::byte> all() const { return {static_cast<std::byte*>(data_), bytes_}; }
  int64_t touched_pages() const {
    std::vector<unsigned char> pages(bytes_ / getpagesize() + 1);
    EXPECT_EQ(mincore(data_, bytes_, pages.data()), 0);
    return std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1) != 0; });
  }

 private:
  size_t bytes_;
  void* data_;
};

TEST_F(LongDecode, OnlyTasksTouchTheirScratchMemory) {
  const Plan plan = plan_for(32);
  const FreshMemory workspace(plan.workspace_bytes());
  OrderedExecutor executor(Order::kAtOnce);
  int64_t touched_by_caller = 0;
  executor.before_tasks = [&] { touched_by_caller = workspace.touched_pages(); };
  run(plan, executor, kKeys, workspace.all());
  EXPECT_EQ(touched_by_caller, 1);  // The queues and the merges' counters.
  EXPECT_GT(workspace.touched_pages(), 1);
}

}  // namespace
}  // namespace splitcore
