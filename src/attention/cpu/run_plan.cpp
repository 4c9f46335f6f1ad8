#include "attention/cpu/run_plan.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>

#include "attention/cpu/item_runner.h"
#include "attention/cpu/merge_tree.h"
#include "attention/cpu/output.h"
#include "runtime/executor.h"
#include "runtime/thread_buffer.h"
#include "runtime/work_queues.h"

namespace splitcore {
namespace {

// The size of a page of memory. Linux places a page near the core that first writes to it.
constexpr int64_t kPageBytes = 4096;

// The most workers that either pass has. The result is at least 1, because a call without items
// still needs a task to write its padding.
int most_workers(const Passes& passes) {
  return static_cast<int>(
      std::max({passes.cascade.worker_items.size(), passes.main.worker_items.size(), size_t{1}}));
}

PartialRows take_rows(Arena& arena, const Tiling& tiling, int64_t rows) {
  const int pitch = tiling.padded(tiling.shape.v_width);
  return {arena.take<RowState>(rows), arena.take<float>(rows * pitch), pitch};
}

// Takes `bytes` that start at a page boundary.
std::byte* take_pages(Arena& arena, int64_t bytes) {
  auto* const memory = arena.take<std::byte>(bytes + kPageBytes);
  return memory + (-reinterpret_cast<uintptr_t>(memory) & (kPageBytes - 1));
}

// The memory common to all of a call's tasks, and the scratch memory of the first
// `tasks_with_scratch`. Any other tasks use their own threads' buffers, so that what the calling
// thread keeps between calls does not grow with the thread count. Either way, nothing but
// a task writes to the pages of its scratch memory, so that they lie near the task's core.
struct Workspace {
  Workspace(Arena& arena, const CpuPlan& plan, const Passes& passes, int64_t batch,
            int tasks_with_scratch)
      : sequences(arena.take<Sequence>(batch)),
        queues(arena, most_workers(passes)),
        merges(arena, std::max(passes.cascade.parts(), passes.main.parts())),
        parts(take_rows(arena, plan.tiling,
                        std::max(passes.cascade.partial_rows, passes.main.partial_rows))),
        cascade_rows(take_rows(arena, plan.tiling,
                               std::ssize(passes.cascade_queries) * plan.tiling.shape.kv_heads *
                                   plan.tiling.shape.group)),
        merged_rows(plan.merged_rows),
        tasks_with_scratch(tasks_with_scratch),
        scratch_bytes(plan.scratch_bytes),
        scratch_memory(take_pages(arena, tasks_with_scratch * scratch_bytes)) {}

  static size_t bytes(const CpuPlan& plan, const Passes& passes, int64_t batch,
                      int tasks_with_scratch) {
    Arena counter;
    const Workspace measured(counter, plan, passes, batch, tasks_with_scratch);
    return counter.buffer_bytes();
  }

  // Returns a task's scratch memory, or null if it cannot be allocated. If the memory is the
  // thread's own buffer, `own` holds that buffer.
  std::byte* scratch_for(int task, std::optional<ThreadBuffer>& own) const {
    if (task < tasks_with_scratch) return scratch_memory + task * scratch_bytes;
    return try_task_buffer(scratch_bytes, own);
  }

  Sequence* sequences;
  WorkQueues queues;
  MergeTree merges;
  PartialRows parts;
  PartialRows cascade_rows;
  int merged_rows;
  int tasks_with_scratch;
  int64_t scratch_bytes;
  std::byte* scratch_memory;
};

// Prefetches the `AttentionCall`, which the calling thread has just written. Its cache lines then
// cross to this core all at once, and not one by one as they are needed.
void prefetch_call(const AttentionCall& call) {
  for (size_t offset = 0; offset < sizeof call; offset += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(&call) + offset);
  }
}

// Runs the items of this task's own workers, and then any items that other tasks have not yet
// started. That makes up for slow cores and wrong cost estimates. An item's bits do not depend on
// which task runs it.
void run_items(const RunContext& run, const Schedule& schedule, const Workspace& workspace,
               int task, int tasks, StopCheck& stop) {
  if (!workspace.queues.may_hold_items()) return;
  std::optional<ThreadBuffer> own_memory;
  std::byte* const memory = workspace.scratch_for(task, own_memory);
  if (memory == nullptr) return;  // The first task always has memory, and takes over these items.
  Arena scratch(memory);
  ItemRunner runner(scratch, run.tiling, workspace.merged_rows);
  workspace.queues.drain(task, tasks, [&](int64_t index) {
    const Item& item = schedule.items[index];
    const bool is_last = index + 1 == std::ssize(schedule.items);
    runner.run(run, item, is_last ? nullptr : &item + 1, schedule.cut_rule, stop);
    if (stop.stopped()) return false;  // The item may have stored no result.
    if (item.first_partial_row != Item::kWholeBlock) workspace.merges.deliver(run, item);
    return true;
  });
}

// Whether a share is so long that Ctrl-C would be delayed if the calling thread finished first and
// waited for it without polling. See `StopCheck::poll_while`.
bool is_long_pass(const Schedule& schedule) {
  return std::ranges::any_of(schedule.worker_costs,
                             [](int64_t ns) { return ns > StopCheck::kLongShareNs; });
}

// Whether the pass must write rows of the output that no sequence uses. Finding that out takes a
// look at every sequence, so it is done once and not by each task.
bool has_padding(const RunContext& run) {
  const auto is_short = [&](const Sequence& sequence) {
    return sequence.band.queries() < run.call.out.tokens;
  };
  return !run.is_cascade() && !run.call.varlen && std::ranges::any_of(run.sequences, is_short);
}

// Runs all of a pass's items and merges in one parallel region.
void run_pass(const RunContext& run, const Schedule& schedule, Workspace& workspace,
              Executor& executor) {
  workspace.queues.fill(schedule.worker_items);
  workspace.merges.start(schedule);
  const int tasks = task_count(executor, std::max<int64_t>(std::ssize(schedule.worker_items), 1));
  // Every task reads `stopped` at every span, so this struct has a cache line to itself.
  struct alignas(kCacheLineBytes) {
    std::atomic<bool> stopped = false;
    std::atomic<int> tasks_at_work = 0;  // Counted only in a long pass.
  } status;
  const bool is_long = is_long_pass(schedule);
  const bool pads = has_padding(run);
  run_tasks(executor, tasks, [run, workspace, tasks, is_long, pads, &schedule, &status](int task) {
    prefetch_call(run.call);
    if (pads) write_padding(run, task, tasks);
    StopCheck stop(status.stopped);
    if (is_long) ++status.tasks_at_work;
    run_items(run, schedule, workspace, task, tasks, stop);
    if (is_long && --status.tasks_at_work > 0) stop.poll_while(status.tasks_at_work);
  });
  if (status.stopped) throw Interrupted();
}

}  // namespace

CpuPlan::CpuPlan(const Tiling& tiling, const Passes& passes, int64_t batch) : tiling(tiling) {
  for (const Schedule* schedule : {&passes.cascade, &passes.main}) {
    for (const Item& item : schedule->items) {
      merged_rows = std::max(merged_rows, ItemRunner::rows_to_merge(tiling, item));
    }
  }
  Arena counter;
  const ItemRunner measured(counter, tiling, merged_rows);
  scratch_bytes = round_up(static_cast<int64_t>(counter.buffer_bytes()), kPageBytes);
  workspace_bytes = Workspace::bytes(*this, passes, batch, most_workers(passes));
  own_workspace_bytes = Workspace::bytes(*this, passes, batch, 1);
}

void run_on_cpu(const CpuPlan& plan, const Passes& passes, const AttentionCall& call,
                std::span<std::byte> memory, Executor& executor) {
  std::optional<ThreadBuffer> own_memory;
  if (memory.empty()) own_memory.emplace(plan.own_workspace_bytes);
  Arena arena(own_memory ? own_memory->data() : memory.data());
  Workspace workspace(arena, plan, passes, call.batch, own_memory ? 1 : most_workers(passes));
  place_sequences(call, passes, [&](int64_t index, const Sequence& sequence) {
    std::construct_at(workspace.sequences + index, sequence);
  });

  const RunContext main{call,
                        plan.tiling,
                        plan.tiling.kernels(),
                        *plan.tiling.set->rows,
                        std::span(workspace.sequences, call.batch),
                        workspace.parts,
                        workspace.cascade_rows,
                        /*batch_invariant=*/passes.main.cut_rule == CutRule::kFixed,
                        passes.blocks != nullptr ? passes.blocks->grid_for(call) : BlockGrid{}};
  if (!passes.cascade_queries.empty()) {
    RunContext cascade = main;
    cascade.cascade_queries = passes.cascade_queries.data();
    run_pass(cascade, passes.cascade, workspace, executor);
  }
  run_pass(main, passes.main, workspace, executor);
}

}  // namespace splitcore
