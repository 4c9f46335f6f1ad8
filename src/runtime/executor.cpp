#include "runtime/executor.h"

#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

#include "core/check.h"
#include "core/stated_limits.h"
#include "runtime/host.h"
#include "runtime/thread_count.h"

namespace splitcore {
namespace {

std::atomic<int> chosen_count = 0;  // The count given to `set_num_threads`, or 0.

// The state of the calling thread's OpenMP thread pool. OpenMP gives each calling thread its own.
struct ThreadPool {
  bool is_started = false;  // Whether this library has run tasks on it.
  bool is_paused = false;   // Whether its threads were ended before the last fork.
  bool is_lost = false;     // Whether its threads stayed behind in the parent of a fork.
};
thread_local ThreadPool thread_pool;

std::optional<int> cpu_quota() {
  static const std::optional<int> quota = cgroup_cpu_quota("/");
  return quota;
}

int count_usable_cpus() { return choose_thread_count(nullptr, omp_get_num_procs(), cpu_quota()); }

std::atomic<int>& usable_cpus() {
  static std::atomic<int> count = count_usable_cpus();
  return count;
}

int team_size() {
  if (thread_pool.is_lost) return 1;
  return choose_team_size(get_num_threads(), current_host().threads, usable_cpus());
}

class OpenMpExecutor final : public Executor {
 public:
  int concurrency() const override { return std::min(get_num_threads(), team_size()); }

  // The team has its full size however few the tasks are, and the spare members idle.
  void run(int count, const std::function<void(int)>& task) override {
    thread_pool.is_started = true;
#pragma omp parallel for schedule(static, 1) num_threads(team_size())
    for (int index = 0; index < count; ++index) task(index);
  }
};

// Ends the thread pool's threads, and returns whether it could. The OpenMP function is looked up at
// run time because the OpenMP runtime in use may be PyTorch's, and PyTorch 2.6's runtime lacks the
// function.
bool pause_pool() {
  using Pause = decltype(omp_pause_resource_all);
  auto* const pause = reinterpret_cast<Pause*>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  return pause != nullptr && pause(omp_pause_soft) == 0;
}

void before_fork() { thread_pool.is_paused = !thread_pool.is_lost && pause_pool(); }

void in_child_of_fork() { thread_pool = {.is_lost = !thread_pool.is_paused}; }

// A child of fork would wait for ever on OpenMP threads that it did not inherit. So those threads
// are ended before the fork, and if that fails the child works on one thread. The handlers are
// registered when the library loads, because another library may start the same thread pool.
[[maybe_unused]] const int kForkHandlers =
    pthread_atfork(before_fork, /*parent=*/nullptr, in_child_of_fork);

}  // namespace

Executor& executor_or_default(Executor* executor) {
  // The built-in executor is never destroyed, because other threads may still be in a call when the
  // process exits. It lies in static memory, because a planned run must not allocate.
  alignas(OpenMpExecutor) static std::byte memory[sizeof(OpenMpExecutor)];
  static Executor& built_in = *new (memory) OpenMpExecutor;
  return executor != nullptr ? *executor : built_in;
}

int usual_workers(const Executor* executor) {
  return executor != nullptr ? task_count(*executor, kMaxWorkers) : get_num_threads();
}

void run_on_each_pool_thread(const std::function<void()>& work) {
  run_tasks(executor_or_default(nullptr), thread_pool.is_started ? team_size() : 1,
            [&](int /*member*/) { work(); });
}

void set_num_threads(int64_t count) {
  check_between("the thread count", count, 1, kMaxWorkers);
  chosen_count = static_cast<int>(count);
  usable_cpus() = count_usable_cpus();  // The affinity may have changed.
}

int get_num_threads() {
  if (const int chosen = chosen_count; chosen > 0) return chosen;
  if (const int host = current_host().threads; host > 0) return std::min(host, kMaxWorkers);
  static const int usual =
      choose_thread_count(std::getenv("OMP_NUM_THREADS"), omp_get_num_procs(), cpu_quota());
  return usual;
}

}  // namespace splitcore
