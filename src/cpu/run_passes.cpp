#include "cpu/run_passes.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <optional>

#include "cpu/item_runner.h"
#include "cpu/output.h"
#include "runtime/executor.h"
#include "runtime/thread_buffer.h"

namespace splitcore {
namespace {

struct alignas(kCacheLineBytes) NextItem {
  std::atomic<int64_t> index;
};

// One task is needed even without items, for the padding.
int64_t most_workers(const Passes& passes) {
  return std::max(
      {std::ssize(passes.pooled.worker_items), std::ssize(passes.main.worker_items), ptrdiff_t{1}});
}

PartialRows take_rows(Arena& arena, const Tiling& tiling, int64_t rows) {
  const int pitch = tiling.padded(tiling.shape.v_width);
  return {arena.take<SoftmaxState>(rows), arena.take<float>(rows * pitch), pitch};
}

// The size of one task's scratch memory.
struct Scratch {
  Scratch(const Passes& passes, const Tiling& tiling) {
    for (const Schedule* schedule : {&passes.pooled, &passes.main}) {
      for (const Item& item : schedule->items) {
        merged_rows = std::max(merged_rows, ItemRunner::rows_to_merge(tiling, item));
      }
    }
    Arena counter;
    const ItemRunner measured(counter, tiling, merged_rows);
    bytes = static_cast<int64_t>(counter.buffer_bytes());
  }

  int merged_rows = 0;
  int64_t bytes = 0;
};

// It holds the scratch memory of the first `tasks_with_scratch` tasks. Any others use their own
// threads' buffers, so that what the calling thread keeps does not grow with the thread count.
struct Workspace {
  Workspace(Arena& arena, const Passes& passes, const Tiling& tiling, int64_t batch,
            Scratch scratch, int tasks_with_scratch)
      : sequences(arena.take<Sequence>(batch)),
        next_items(arena.take<NextItem>(most_workers(passes))),
        parts(take_rows(arena, tiling,
                        std::max(passes.pooled.partial_rows, passes.main.partial_rows))),
        pooled_rows(take_rows(
            arena, tiling, std::ssize(passes.pool) * tiling.shape.kv_heads * tiling.shape.group)),
        scratch(scratch),
        tasks_with_scratch(tasks_with_scratch),
        scratch_memory(arena.take<std::byte>(tasks_with_scratch * scratch.bytes)) {}

  static size_t bytes(const Passes& passes, const Tiling& tiling, int64_t batch, Scratch scratch,
                      int tasks_with_scratch) {
    Arena counter;
    const Workspace measured(counter, passes, tiling, batch, scratch, tasks_with_scratch);
    return counter.buffer_bytes();
  }

  // Null if there is no memory for it. `own` holds the thread's buffer, where that is used.
  std::byte* scratch_for(int task, std::optional<ThreadBuffer>& own) const {
    if (task < tasks_with_scratch) return scratch_memory + task * scratch.bytes;
    try {
      return own.emplace(scratch.bytes, ThreadBuffer::Use::kTask).data();
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }

  Sequence* sequences;
  NextItem* next_items;  // For each worker.
  PartialRows parts;
  PartialRows pooled_rows;
  Scratch scratch;
  int tasks_with_scratch;
  std::byte* scratch_memory;
};

// The caller has just written the call. Its cache lines then cross to this core all at once, and
// not one by one as they are needed.
void fetch(const AttentionCall& call) {
  for (size_t offset = 0; offset < sizeof call; offset += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(&call) + offset);
  }
}

// A task starts on its own workers' shares and then takes what is left of the others, because
// cores are noisy or unequal. Who runs an item does not change its bits.
void run_items(const RunContext& run, const Schedule& schedule, const Workspace& workspace,
               int task, int tasks, StopCheck& stop) {
  std::optional<ThreadBuffer> own_memory;
  std::byte* const memory = workspace.scratch_for(task, own_memory);
  if (memory == nullptr) return;  // The first task always has memory, and takes over this share.
  Arena scratch(memory);
  ItemRunner runner(scratch, run.tiling, workspace.scratch.merged_rows);
  const int64_t workers = std::ssize(schedule.worker_items);
  const int64_t first_worker = even_piece(workers, tasks, task).begin;
  for (int64_t turn = 0; turn < workers; ++turn) {
    const int64_t worker = (first_worker + turn) % workers;
    const int64_t end = schedule.worker_items[worker].end;
    std::atomic<int64_t>& next = workspace.next_items[worker].index;
    while (next.load(std::memory_order_relaxed) < end && !stop.stopped()) {
      const int64_t item = next.fetch_add(1, std::memory_order_relaxed);
      if (item < end) runner.run(run, schedule.items[item], stop);
    }
  }
}

void run_merges(const RunContext& run, const Schedule& schedule, int task, int tasks) {
  const Range mergers = even_piece(std::ssize(schedule.merger_slices), tasks, task);
  const int64_t end = schedule.merger_slices[mergers.end - 1].end;
  for (int64_t slice = schedule.merger_slices[mergers.begin].begin; slice < end; ++slice) {
    merge_and_finish(run, schedule.merges[schedule.slices[slice].merge],
                     schedule.slices[slice].rows);
  }
}

// Whether one task could keep the others waiting for long enough to delay Ctrl-C.
bool is_long_pass(const Schedule& schedule) {
  constexpr int64_t kLongShareNs = 100'000'000;
  return std::ranges::any_of(schedule.worker_costs, [](int64_t ns) { return ns > kLongShareNs; });
}

void run_pass(const RunContext& run, const Schedule& schedule, const Workspace& workspace,
              Executor& executor) {
  const int64_t workers = std::ssize(schedule.worker_items);
  for (int64_t worker = 0; worker < workers; ++worker) {
    std::construct_at(workspace.next_items + worker)
        ->index.store(schedule.worker_items[worker].begin, std::memory_order_relaxed);
  }
  const int tasks = task_count(executor, std::max<int64_t>(workers, 1));
  // Every task reads it at every tile, so it has a cache line to itself.
  struct alignas(kCacheLineBytes) {
    std::atomic<bool> stopped = false;
    std::atomic<int> tasks_at_work = 0;  // Counted only in a long pass.
  } flag;
  const bool is_long = is_long_pass(schedule);
  run_tasks(executor, tasks, [run, workspace, tasks, is_long, &schedule, &flag](int task) {
    fetch(run.call);
    if (run.pool.empty()) write_padding(run, task, tasks);
    StopCheck stop(flag.stopped);
    if (is_long) ++flag.tasks_at_work;
    run_items(run, schedule, workspace, task, tasks, stop);
    if (is_long && --flag.tasks_at_work > 0) stop.poll_while(flag.tasks_at_work);
  });
  if (flag.stopped) throw detail::Interrupted();
  const int merge_tasks = task_count(executor, std::ssize(schedule.merger_slices));
  run_tasks(executor, merge_tasks, [&](int task) { run_merges(run, schedule, task, merge_tasks); });
}

}  // namespace

size_t workspace_bytes(const Passes& passes, const Tiling& tiling, int64_t batch) {
  return Workspace::bytes(passes, tiling, batch, Scratch(passes, tiling),
                          static_cast<int>(most_workers(passes)));
}

void run_passes(const Passes& passes, const Tiling& tiling, const AttentionCall& call,
                std::span<std::byte> memory, Executor& executor) {
  const Scratch scratch(passes, tiling);
  const int tasks_with_scratch = memory.empty() ? 1 : static_cast<int>(most_workers(passes));
  std::optional<ThreadBuffer> own_memory;
  if (memory.empty()) {
    own_memory.emplace(Workspace::bytes(passes, tiling, call.batch, scratch, tasks_with_scratch));
  }
  Arena arena(own_memory ? own_memory->data() : memory.data());
  const Workspace workspace(arena, passes, tiling, call.batch, scratch, tasks_with_scratch);
  place_sequences(call, passes, [&](int64_t index, const Sequence& sequence) {
    std::construct_at(workspace.sequences + index, sequence);
  });

  RunContext run{call,
                 tiling,
                 *tiling.kernels,
                 std::span(workspace.sequences, call.batch),
                 workspace.parts,
                 workspace.pooled_rows,
                 passes.pool};
  if (!passes.pool.empty()) run_pass(run, passes.pooled, workspace, executor);
  run.pool = {};
  run_pass(run, passes.main, workspace, executor);
}

}  // namespace splitcore
