#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <thread>

#include "attention/plan/machine_model.h"
#include "runtime/executor.h"
#include "runtime/stop_check.h"
#include "runtime/work_queues.h"

namespace splitcore {

// Runs the stages of a backward pass one after another, each as one parallel region. A stage is a
// list of items that may run in any order. It throws `Interrupted` if the host stops it.
class Stages {
 public:
  // Runs item `index`. `scratch` is the task's own memory, whose contents do not outlive the item.
  using RunItem = std::function<void(int64_t index, Arena& scratch, StopCheck& stop)>;

  // The arena provides the first task's scratch memory. The others use their threads' buffers.
  Stages(Arena& arena, Executor& executor, const MachineModel& model, size_t scratch_bytes);

  // Starts each worker on its range of the items. Tasks that finish early take over the rest.
  // `work_ns` is the modelled time of all the items.
  void run(std::span<const Range> worker_items, double work_ns, const RunItem& run_item);
  // The same for items of similar cost, on as many workers as `work_ns` in all is worth.
  void run_evenly(int64_t items, double work_ns, const RunItem& run_item);

 private:
  Executor& executor_;
  const MachineModel& model_;
  WorkQueues queues_;
  size_t scratch_bytes_;
  std::byte* first_scratch_;
  std::atomic<bool> stopped_ = false;
  // The calling thread keeps one check for all stages, each of which may be too short to poll.
  StopCheck callers_stop_{stopped_};
  std::thread::id caller_ = std::this_thread::get_id();
};

}  // namespace splitcore
