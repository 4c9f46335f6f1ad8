#include "attention/cuda/run_attention.h"

#include <algorithm>
#include <memory>

#include "attention/cuda/describe_call.h"
#include "attention/cuda/gpu_tiles.h"
#include "runtime/arena.h"
#include "runtime/cuda/gpu_memory.h"
#include "runtime/thread_buffer.h"

namespace splitcore::cuda {
namespace {

// Room in an arena for the arrays of one `PassTasks`.
struct PassArrays {
  PassArrays(Arena& arena, const PassTasks& pass)
      : tasks(arena.take<Task>(std::ssize(pass.tasks))),
        worker_starts(arena.take<int32_t>(std::ssize(pass.worker_starts))),
        merges(arena.take<TaskMerge>(std::ssize(pass.merges))) {}

  void fill(const PassTasks& pass) const {
    std::ranges::copy(pass.tasks, tasks);
    std::ranges::copy(pass.worker_starts, worker_starts);
    std::ranges::copy(pass.merges, merges);
  }

  Task* tasks;
  int32_t* worker_starts;
  TaskMerge* merges;
};

std::span<const uint64_t> block_words_of(const Passes& passes) {
  return passes.blocks != nullptr ? passes.blocks->words() : std::span<const uint64_t>{};
}

// The arrays that the host sends to the GPU with each run. They have the same layout on both sides,
// and are copied in one piece. Because every run sends them, a plan owns nothing on a GPU, and a
// captured graph does not depend on the plan.
struct Tables {
  Tables(Arena& arena, const GpuPlan& plan, const Passes& passes, int64_t batch, bool has_rules)
      : sequences(arena.take<JobSequence>(batch)),
        rules(arena.take<BandRule>(has_rules ? batch : 0)),
        cascade_queries(arena.take<CascadeQuery>(std::ssize(passes.cascade_queries))),
        block_words(arena.take<uint64_t>(std::ssize(block_words_of(passes)))),
        cascade(arena, plan.cascade),
        main(arena, plan.main),
        end(arena.take<std::byte>(0)) {}

  std::byte* begin() const { return reinterpret_cast<std::byte*>(sequences); }

  JobSequence* sequences;
  BandRule* rules;
  CascadeQuery* cascade_queries;
  uint64_t* block_words;
  PassArrays cascade;
  PassArrays main;
  std::byte* end;
};

JobPartials take_rows(Arena& arena, int64_t rows, int64_t v_width) {
  return {arena.take<SoftmaxState>(rows), arena.take<float>(rows * partial_width(v_width))};
}

struct Workspace {
  Workspace(Arena& arena, const GpuPlan& plan, const Passes& passes, const HeadShape& shape,
            int64_t batch, bool has_rules)
      : tables(arena, plan, passes, batch, has_rules),
        parts(take_rows(arena, std::max(plan.cascade.partial_rows, plan.main.partial_rows),
                        shape.v_width)),
        cascade_rows(take_rows(arena,
                               std::ssize(passes.cascade_queries) * shape.kv_heads * shape.group,
                               shape.v_width)) {}

  Tables tables;
  JobPartials parts;
  JobPartials cascade_rows;
};

// Builds the tables in host memory, and queues their copy to `on_gpu`.
void send_tables(const GpuPlan& plan, const Passes& passes, const AttentionCall& call,
                 bool has_rules, Queue queue, const Tables& on_gpu) {
  const auto bytes = static_cast<size_t>(on_gpu.end - on_gpu.begin());
  const ThreadBuffer buffer(bytes + kCacheLineBytes);
  Arena arena(buffer.data());
  const Tables tables(arena, plan, passes, call.batch, has_rules);
  place_sequences(call, passes, [&](int64_t index, const Sequence& sequence) {
    std::construct_at(tables.sequences + index, JobSequence{sequence});
    if (has_rules) tables.rules[index] = BandRule::of(*call.mask, index);
  });
  std::ranges::copy(passes.cascade_queries, tables.cascade_queries);
  std::ranges::copy(block_words_of(passes), tables.block_words);
  tables.cascade.fill(plan.cascade);
  tables.main.fill(plan.main);
  backend().upload(queue, {tables.begin(), bytes}, on_gpu.begin());
}

// Queues one pass: a thread block for each worker, and then `finish_rows` if it has any work.
void run_pass(AttentionJob job, const PassTasks& pass, const PassArrays& arrays, Queue queue) {
  job.tasks = arrays.tasks;
  job.worker_starts = arrays.worker_starts;
  job.merges = arrays.merges;
  job.merge_count = std::ssize(pass.merges);
  job.most_merge_rows = pass.most_merge_rows;
  if (!pass.tasks.empty()) {
    backend().attend({queue, static_cast<int>(pass.worker_starts.size()) - 1}, job);
  }
  // `finish_rows` gives each row to one warp.
  const int64_t blank_rows =
      job.has_blank_rows ? job.out.batch * job.out.heads * job.out.tokens : 0;
  if (const int64_t rows = std::max(job.merge_count * job.most_merge_rows, blank_rows); rows > 0) {
    backend().finish_rows(Launch::over(ceil_div(rows, kBlockWarps), queue), job);
  }
}

}  // namespace

size_t workspace_bytes(const GpuPlan& plan, const Passes& passes, const HeadShape& shape,
                       int64_t batch) {
  Arena counter;
  const Workspace measured(counter, plan, passes, shape, batch, /*has_rules=*/true);
  return counter.buffer_bytes();
}

void run_attention(const GpuPlan& plan, const Passes& passes, const AttentionCall& call,
                   std::span<std::byte> memory, CudaStream stream) {
  if (call.has_no_rows()) return;
  const Queue queue{call.gpu, stream};
  const HeadShape shape = HeadShape::of(call);
  std::optional<SequenceJob> check = describe_sequences(call);
  const GpuBuffer buffer(queue, workspace_bytes(plan, passes, shape, call.batch), memory);
  Arena arena(buffer.data());
  const Workspace workspace(arena, plan, passes, shape, call.batch, check.has_value());
  const Tables& tables = workspace.tables;
  send_tables(plan, passes, call, check.has_value(), queue, tables);
  if (check) {
    check->sequences = tables.sequences;
    check->rules = tables.rules;
    backend().check_sequences(Launch::over(call.batch, queue), *check);
  }

  AttentionJob job = describe_attention(call);
  job.prefill_tile_keys = plan.prefill_tile_keys;
  job.decode_tile_keys = plan.decode_tile_keys;
  job.cut_rule = plan.cut_rule;
  job.sequences = tables.sequences;
  job.parts = workspace.parts;
  job.cascade_rows = workspace.cascade_rows;
  if (passes.blocks != nullptr) {
    job.blocks = passes.blocks->grid_for(call);
    job.blocks.words = tables.block_words;
  }
  if (!passes.cascade_queries.empty()) {
    AttentionJob cascade = job;
    cascade.cascade_queries = tables.cascade_queries;
    cascade.has_blank_rows = false;
    run_pass(cascade, plan.cascade, tables.cascade, queue);
  }
  run_pass(job, plan.main, tables.main, queue);
}

}  // namespace splitcore::cuda
