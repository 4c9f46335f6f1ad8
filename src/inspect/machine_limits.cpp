#include "inspect/machine_limits.h"

#include <atomic>

#include "core/integers.h"
#include "inspect/probe_table.h"
#include "runtime/cpu_features.h"
#include "runtime/executor.h"
#include "runtime/instruction_set.h"

namespace splitcore {
namespace {

// Runs a probe on all threads, and returns the sum of its results.
double run_probe(double (*probe)(int64_t rounds)) {
  constexpr int64_t kRounds = 2'000'000;
  Executor& executor = executor_or_default(nullptr);
  std::atomic<double> operations = 0;
  run_tasks(executor, executor.concurrency(), [&](int /*task*/) { operations += probe(kRounds); });
  return operations;
}

}  // namespace

double run_multiply_adds() { return run_probe(usable_sets().front().probes->multiply_adds); }

double run_bfloat16_dots() {
  [[maybe_unused]] static const CpuFeatures has = cpu_features();
#if defined(__x86_64__)
  if (has.avx512_bf16) return run_probe(kAvx512BFloat16Probe.bfloat16_dots);
#elif defined(__aarch64__)
  if (has.neon_bf16) return run_probe(kNeonBFloat16Probe.bfloat16_dots);
#endif
  return 0;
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
