#include "runtime/executor.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "core/check.h"
#include "core/stated_limits.h"
#include "runtime/thread_count.h"

namespace splitcore {
namespace {

std::atomic<int>& thread_count() {
  static std::atomic<int> count = choose_thread_count(std::getenv("OMP_NUM_THREADS"),
                                                      omp_get_num_procs(), cgroup_cpu_quota("/"));
  return count;
}

class OpenMpExecutor final : public Executor {
 public:
  int concurrency() const override { return get_num_threads(); }

  void run(int count, const std::function<void(int)>& task) override {
    // libgomp ends the threads that a smaller team leaves out, so the team keeps its full size.
#pragma omp parallel for schedule(static, 1) num_threads(get_num_threads())
    for (int index = 0; index < count; ++index) task(index);
  }
};

// A child of fork would wait for ever on pool threads that it did not inherit, so the pool is
// released first. This is registered at load, because another library may start the same pool.
[[maybe_unused]] const int kForkHandler = pthread_atfork(
    [] { omp_pause_resource_all(omp_pause_soft); }, /*parent=*/nullptr, /*child=*/nullptr);

}  // namespace

Executor& executor_or_default(Executor* executor) {
  static OpenMpExecutor built_in;
  return executor != nullptr ? *executor : built_in;
}

void set_num_threads(int64_t count) {
  check_between("the thread count", count, 1, kMaxWorkers);
  thread_count() = static_cast<int>(count);
}

int get_num_threads() { return thread_count(); }

}  // namespace splitcore
