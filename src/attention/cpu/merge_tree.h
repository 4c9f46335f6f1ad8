#pragma once

#include <atomic>

#include "attention/cpu/run_context.h"
#include "attention/plan/schedule.h"
#include "runtime/arena.h"

namespace splitcore {

// Merges the parts of a pass's split blocks while its items are still running, so that the merges
// need no parallel region of their own and no task waits.
//
// A block's parts are the leaves of a tree. Each node joins a few neighbouring results, and is
// merged by the task that delivers the last of them. That task stores the node's result in place of
// the first one, and delivers it to the node above. The root finishes the block's rows. So the work
// that follows the last item grows only with the logarithm of the block's parts.
//
// The tree depends only on the plan, and each node merges in key order. The result's bits are
// therefore the same whichever tasks do the merges. A batch-invariant block has just one node,
// because it must give the bits that `ItemRunner` gives when it merges all the parts itself.
//
// The object only points to its counters, which are in the arena, so its copies share them.
class MergeTree {
 public:
  // `most_parts` is the greatest `Schedule::parts()` of the passes that will be run.
  MergeTree(Arena& arena, int64_t most_parts);

  // Starts a pass, and borrows its schedule. No task may be running.
  void start(const Schedule& schedule);

  // Records that an item of a split block has stored its partial result, and does every merge that
  // lacked only this result.
  void deliver(const RunContext& run, const Item& item) const;

 private:
  const Schedule* schedule_ = nullptr;
  // How many results each node has been given. A node's counter is at the index of the part in
  // which its second result lies, because no two nodes have that part in common.
  std::atomic<int>* delivered_;
};

}  // namespace splitcore
