#include "splitcore/detail/machine.h"

#include <atomic>

#include "core/integers.h"
#include "cuda/backend.h"
#include "kernels/dispatch.h"
#include "runtime/executor.h"
#include "splitcore/info.h"

namespace splitcore {

Info info() {
  Info result{.version = detail::version(),
              .isa = active_kernels().name,
              .isas = {},
              .threads = get_num_threads(),
              .cuda_built = cuda::built_backend() != nullptr};
  for (const KernelTable& table : usable_kernels()) result.isas.emplace_back(table.name);
  return result;
}

const char* detail::version() { return SPLITCORE_VERSION; }

void detail::use_isa(std::string_view name) { use_kernels(name); }

void detail::use_cuda_backend(const void* backend) {
  cuda::use_backend(static_cast<const cuda::Backend*>(backend));
}

// The limits are those of the best instruction set, whichever one is in use.
double detail::run_multiply_adds() {
  constexpr int64_t kRounds = 2'000'000;
  Executor& executor = executor_or_default(nullptr);
  std::atomic<double> operations = 0;
  run_tasks(executor, executor.concurrency(), [&](int /*task*/) {
    operations += usable_kernels().front().probes.multiply_adds(kRounds);
  });
  return operations;
}

void detail::read_memory(std::span<const std::byte> memory) {
  Executor& executor = executor_or_default(nullptr);
  const int tasks = executor.concurrency();
  run_tasks(executor, tasks, [&](int task) {
    const Range own = even_piece(std::ssize(memory), tasks, task);
    usable_kernels().front().probes.read(memory.data() + own.begin, own.size());
  });
}

}  // namespace splitcore
