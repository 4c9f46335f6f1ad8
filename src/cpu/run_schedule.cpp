#include "cpu/run_schedule.h"

#include <atomic>
#include <memory>
#include <optional>

#include "cpu/item_runner.h"
#include "cpu/output.h"
#include "runtime/executor.h"

namespace splitcore {
namespace {

struct alignas(kCacheLineBytes) NextItem {
  std::atomic<int64_t> index;
};

struct Workspace {
  Workspace(Arena& arena, const Schedule& schedule, const Tiling& tiling, int64_t batch, int tasks)
      : sequences(arena.take<Sequence>(batch)),
        next_items(arena.take<NextItem>(std::ssize(schedule.worker_items))) {
    partials.pitch = tiling.padded(tiling.shape.v_width);
    partials.states = arena.take<SoftmaxState>(schedule.partial_rows);
    partials.totals = arena.take<float>(schedule.partial_rows * partials.pitch);
    Arena counter;
    const ItemRunner measured(counter, tiling);
    scratch_bytes = static_cast<int64_t>(counter.buffer_bytes());
    scratch = arena.take<std::byte>(tasks * scratch_bytes);
  }

  static size_t bytes(const Schedule& schedule, const Tiling& tiling, int64_t batch, int tasks) {
    Arena counter;
    const Workspace measured(counter, schedule, tiling, batch, tasks);
    return counter.buffer_bytes();
  }

  Sequence* sequences;
  NextItem* next_items;  // For each worker.
  PartialRows partials;
  int64_t scratch_bytes;  // For each task.
  std::byte* scratch;
};

void place_sequences(const AttentionCall& call, Sequence* sequences) {
  int64_t q_start = 0;
  int64_t kv_start = 0;
  for (int64_t index = 0; index < call.batch; ++index) {
    const Band band = call.band(index);
    std::construct_at(sequences + index, Sequence{band, q_start, kv_start});
    if (call.packed) {
      q_start += band.queries();
      kv_start += band.keys().size();
    }
  }
}

// A task starts on its own workers' shares and then takes what is left of the others, because
// cores are noisy or unequal. Who runs an item does not change its bits.
void run_items(const RunContext& run, const Schedule& schedule, const Workspace& workspace,
               int task, int tasks) {
  Arena scratch(workspace.scratch + task * workspace.scratch_bytes);
  ItemRunner runner(scratch, run.tiling);
  const int64_t workers = std::ssize(schedule.worker_items);
  const int64_t first_worker = even_piece(workers, tasks, task).begin;
  for (int64_t turn = 0; turn < workers; ++turn) {
    const int64_t worker = (first_worker + turn) % workers;
    const int64_t end = schedule.worker_items[worker].end;
    std::atomic<int64_t>& next = workspace.next_items[worker].index;
    while (next.load(std::memory_order_relaxed) < end) {
      const int64_t item = next.fetch_add(1, std::memory_order_relaxed);
      if (item < end) runner.run(run, schedule.items[item]);
    }
  }
}

void run_merges(const RunContext& run, const Schedule& schedule, int task, int tasks) {
  const Range mergers = even_piece(std::ssize(schedule.merger_slices), tasks, task);
  const int64_t end = schedule.merger_slices[mergers.end - 1].end;
  for (int64_t slice = schedule.merger_slices[mergers.begin].begin; slice < end; ++slice) {
    merge_and_write(run, schedule.merges[schedule.slices[slice].merge], schedule.slices[slice].rows);
  }
}

// One task is needed even without items, for the padding.
int64_t most_tasks(const Schedule& schedule) {
  return std::max<int64_t>(std::ssize(schedule.worker_items), 1);
}

}  // namespace

size_t workspace_bytes(const Schedule& schedule, const Tiling& tiling, int64_t batch) {
  return Workspace::bytes(schedule, tiling, batch, static_cast<int>(most_tasks(schedule)));
}

void run_schedule(const Schedule& schedule, const Tiling& tiling, const AttentionCall& call,
                  std::span<std::byte> memory, Executor& executor) {
  const int tasks = task_count(executor, most_tasks(schedule));
  std::optional<ThreadBuffer> own_memory;
  Arena arena(memory.empty()
                  ? own_memory.emplace(Workspace::bytes(schedule, tiling, call.batch, tasks)).data()
                  : memory.data());
  const Workspace workspace(arena, schedule, tiling, call.batch, tasks);
  place_sequences(call, workspace.sequences);
  for (size_t worker = 0; worker < schedule.worker_items.size(); ++worker) {
    std::construct_at(workspace.next_items + worker)->index.store(
        schedule.worker_items[worker].begin, std::memory_order_relaxed);
  }

  const RunContext run{call, tiling, *tiling.kernels,
                       std::span(workspace.sequences, call.batch), workspace.partials};
  run_tasks(executor, tasks, [run, workspace, tasks, &schedule](int task) {
    // A copy fetches the caller's cache lines all at once, and not one by one as they are needed.
    const RunContext own = run;
    write_padding(own, task, tasks);
    run_items(own, schedule, workspace, task, tasks);
  });
  const int merge_tasks = task_count(executor, std::ssize(schedule.merger_slices));
  run_tasks(executor, merge_tasks, [&](int task) { run_merges(run, schedule, task, merge_tasks); });
}

}  // namespace splitcore
