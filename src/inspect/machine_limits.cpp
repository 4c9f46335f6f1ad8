#include "inspect/machine_limits.h"

#include <atomic>

#include "core/integers.h"
#include "inspect/probe_table.h"
#include "runtime/executor.h"
#include "runtime/instruction_set.h"

namespace splitcore {

double run_multiply_adds() {
  constexpr int64_t kRounds = 2'000'000;
  Executor& executor = executor_or_default(nullptr);
  std::atomic<double> operations = 0;
  run_tasks(executor, executor.concurrency(), [&](int /*task*/) {
    operations += usable_sets().front().probes->multiply_adds(kRounds);
  });
  return operations;
}

void read_memory(std::span<const std::byte> memory) {
  Executor& executor = executor_or_default(nullptr);
  const int tasks = executor.concurrency();
  run_tasks(executor, tasks, [&](int task) {
    const Range own = even_piece(std::ssize(memory), tasks, task);
    usable_sets().front().probes->read(memory.data() + own.begin, own.size());
  });
}

}  // namespace splitcore
