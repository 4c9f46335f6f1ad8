#include "attention/backward/stages.h"

#include <vector>

#include "attention/plan/schedule.h"
#include "runtime/thread_buffer.h"

namespace splitcore {

Stages::Stages(Arena& arena, Executor& executor, const MachineModel& model, size_t scratch_bytes)
    : executor_(executor),
      model_(model),
      queues_(arena, model.workers),
      scratch_bytes_(scratch_bytes),
      first_scratch_(arena.take<std::byte>(static_cast<int64_t>(scratch_bytes))) {}

void Stages::run(std::span<const Range> worker_items, double work_ns, const RunItem& run_item) {
  queues_.fill(worker_items);
  const int tasks = task_count(executor_, std::ssize(worker_items));
  const bool is_long = work_ns > StopCheck::kLongShareNs * tasks;
  std::atomic<int> tasks_at_work = 0;
  run_tasks(executor_, tasks, [&](int task) {
    std::optional<ThreadBuffer> own_memory;
    std::byte* const memory =
        task == 0 ? first_scratch_ : try_task_buffer(scratch_bytes_, own_memory);
    if (memory == nullptr) return;  // The first task takes over these items.
    StopCheck own_stop(stopped_);
    StopCheck& stop = std::this_thread::get_id() == caller_ ? callers_stop_ : own_stop;
    ++tasks_at_work;
    queues_.drain(task, tasks, [&](int64_t index) {
      Arena scratch(memory);
      run_item(index, scratch, stop);
      return !stop.stopped();
    });
    if (--tasks_at_work > 0 && is_long) stop.poll_while(tasks_at_work);
  });
  if (stopped_) throw Interrupted();
}

void Stages::run_evenly(int64_t items, double work_ns, const RunItem& run_item) {
  if (items == 0) return;
  std::vector<Range> worker_items(std::min<int64_t>(items, workers_worth_waking(work_ns, model_)));
  for (int64_t worker = 0; worker < std::ssize(worker_items); ++worker) {
    worker_items[worker] = even_piece(items, std::ssize(worker_items), worker);
  }
  run(worker_items, work_ns, run_item);
}

}  // namespace splitcore
