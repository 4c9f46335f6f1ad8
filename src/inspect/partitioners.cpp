#include "inspect/partitioners.h"

#include <utility>

#include "ascend/line.h"
#include "ascend/partition.h"

namespace splitcore::inspect {
namespace {

// Deals whole row blocks to the workers in turn, and returns each worker's blocks. Without `fold`,
// a turn takes all of one KV head's blocks. With `fold`, a turn takes a pair of blocks from the two
// ends of a head. Under a causal mask, all such pairs cost about the same.
std::vector<std::vector<int64_t>> deal_blocks(const Line& line, int workers, bool fold) {
  std::vector<std::vector<int64_t>> worker_blocks;
  int64_t turn = 0;
  const auto next_worker = [&]() -> std::vector<int64_t>& {
    if (std::ssize(worker_blocks) < workers) worker_blocks.emplace_back();
    return worker_blocks[turn++ % workers];
  };
  for (Range head; head.end < line.end().block;) {
    head = ascend::blocks_of_head(line, head.end);
    if (line.block(head.begin).rows == 0) continue;
    if (!fold) {
      std::vector<int64_t>& blocks = next_worker();
      for (int64_t block = head.begin; block < head.end; ++block) blocks.push_back(block);
      continue;
    }
    for (int64_t low = head.begin, high = head.end - 1; low <= high; ++low, --high) {
      std::vector<int64_t>& blocks = next_worker();
      blocks.push_back(low);
      if (low < high) blocks.push_back(high);
    }
  }
  return worker_blocks;
}

}  // namespace

Schedule schedule_line(const Line& line, Partitioner partitioner, int workers,
                       const MachineModel& model) {
  using enum Partitioner;
  if (line.end().block == 0) return {};
  if (partitioner == kOurs) return schedule_evenly(line, workers, model);
  if (partitioner == kAscend) {
    std::vector<Cut> cuts = ascend::ascend_partition(line, workers);
    cuts.back() = line.end();  // Rows that see no key must still be written.
    return schedule_cuts(line, cuts);
  }
  ScheduleBuilder builder(line);
  for (const std::vector<int64_t>& blocks : deal_blocks(line, workers, partitioner == kFolded)) {
    builder.add_worker();
    for (const int64_t block : blocks) builder.add_work({block, 0}, {block + 1, 0});
  }
  return std::move(builder).finish();
}

}  // namespace splitcore::inspect
