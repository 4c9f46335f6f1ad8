// From a task to the rows and keys that a block of threads works on.
#pragma once

#include "attention/cuda/kernels/elements.h"

namespace splitcore::cuda {

// All that masks and score terms need of one row. Keys count from the start of the shared prefix.
struct BlockRow {
  QueryRow place{.sequence = -1};
  int32_t prefix_end = 0;
  int32_t window_begin = 0;
  int32_t window_end = 0;
  int32_t tree_begin = 0;
  float slope = 0;
  double position = 0;
  // Each at its first column.
  const std::byte* bias = nullptr;
  const std::byte* keep = nullptr;
  const std::byte* tree = nullptr;

  // An unused row sees no key.
  SPLITCORE_DEVICE bool is_used() const { return place.sequence >= 0; }
};

struct BlockKeys {
  KeySet all;        // The task's share.
  KeySet unmasked;   // Those that no band or tree hides from any row.
  int64_t kv_start;  // Of the sequence's own keys.
  int32_t sequence;
  int32_t head;
};

// It lies in shared memory, which keeps it out of the main loop's registers.
template <int kRows>
struct alignas(16) RowBlockState {
  BlockKeys keys;
  BlockRow rows[kRows];
};

// Keys that all lie in the shared prefix, or all in the sequence's own.
struct KeyTile {
  int32_t begin = 0;
  int32_t end = 0;

  SPLITCORE_DEVICE int size() const { return end - begin; }
};

SPLITCORE_DEVICE bool has_query(const JobSequence& sequence, int64_t query) {
  return !sequence.refused && query < sequence.band.queries();
}

SPLITCORE_DEVICE QueryRow row_of(const AttentionJob& job, const TaskRows& task, int index) {
  return QueryRow::of(task.sequence, task.head, task.first_row + index, job.group,
                      job.cascade_queries);
}

SPLITCORE_DEVICE BlockRow describe_row(const AttentionJob& job, QueryRow place) {
  const JobSequence& sequence = job.sequences[place.sequence];
  if (!has_query(sequence, place.query)) return {};
  const Band& band = sequence.band;
  BlockRow row{place, static_cast<int32_t>(band.prefix().end)};
  if (const Range window = band.window(place.query); !window.empty()) {
    row.window_begin = static_cast<int32_t>(window.begin);
    row.window_end = static_cast<int32_t>(window.end);
  }
  row.tree_begin = static_cast<int32_t>(band.tree_keys().begin);
  row.position = band.position() + place.query;
  if (const RowArray& slopes = job.alibi_slopes; slopes.data != nullptr) {
    row.slope = read_float(slopes.dtype, slopes.row(place.sequence, place.head, 0));
  }
  const int64_t query = job.mask_index.row(place.query, sequence.q_start);
  if (job.bias.data != nullptr) row.bias = job.bias.row(place.sequence, place.head, query);
  if (job.keep.data != nullptr) row.keep = job.keep.row(place.sequence, place.head, query);
  if (job.tree.data != nullptr) row.tree = job.tree.row(place.sequence, 0, place.query);
  return row;
}

// The task's share of its block's keys, which may be fewer than were planned.
SPLITCORE_DEVICE KeySet keys_of_task(const AttentionJob& job, const Task& task,
                                     const KeySet& keys) {
  const int64_t tile_keys = task.is_decode ? job.decode_tile_keys : job.prefill_tile_keys;
  return keys_in_run({task.first_tile, task.end_tile}, task.planned, keys, tile_keys, job.cut_rule);
}

SPLITCORE_DEVICE BlockKeys describe_keys(const AttentionJob& job, const Task& task) {
  BlockKeys keys{
      .all = {}, .unmasked = {}, .kv_start = 0, .sequence = task.sequence, .head = task.head};
  // The pooled rows are of many sequences, so each is masked by itself.
  if (job.cascade_queries != nullptr) {
    keys.all = keys_of_task(job, task, {{}, {0, job.shared_keys}});
    return keys;
  }
  const JobSequence& sequence = job.sequences[task.sequence];
  const Range queries{row_of(job, task, 0).query, row_of(job, task, task.rows - 1).query + 1};
  if (!has_query(sequence, queries.begin)) return keys;
  const Band band = sequence.band.from_key(sequence.in_cascade() ? job.shared_keys : 0);
  const Coverage coverage = band.coverage(intersect(queries, {0, band.queries()}));
  keys.all = keys_of_task(job, task, coverage.by_any);
  if (job.bias.data == nullptr && job.keep.data == nullptr) {
    const Range before_tree{0, band.tree_keys().begin};
    keys.unmasked =
        job.tree.data != nullptr ? coverage.by_all.within(before_tree) : coverage.by_all;
  }
  keys.kv_start = sequence.kv_start;
  return keys;
}

// Takes up `kRows` of the task's rows from `first`, and says whether any is in use. It ends with a
// barrier, before which no thread may still be reading `block`.
template <int kRows, int kMostRows>
SPLITCORE_DEVICE bool enter_rows(const AttentionJob& job, const Task& task, int first,
                                 RowBlockState<kMostRows>& block) {
  static_assert(kRows <= kMostRows && kRows <= kBlockThreads);
  const int index = thread_index();
  BlockRow row;
  if (index < kRows && first + index < task.rows) {
    row = describe_row(job, row_of(job, task, first + index));
  }
  if (index < kRows) block.rows[index] = row;
  if (index == kBlockThreads - 1) block.keys = describe_keys(job, task);
  return barrier_any(row.is_used());
}

// A task has more rows than the tile where the call needs another kernel than its plan's.
template <class Block, class State>
SPLITCORE_DEVICE void run_task(const AttentionJob& job, const Task& task, State& state,
                               typename Block::Memory& memory) {
  for (int first = 0; first < task.rows; first += Block::kRows) {
    if (!enter_rows<Block::kRows>(job, task, first, state)) continue;
    Block(job, state.keys, state.rows, memory).run(task, first);
  }
}

// The first tile from this key on; empty after the last.
template <int kKeys>
SPLITCORE_DEVICE KeyTile tile_from(const AttentionJob& job, const BlockKeys& keys, int64_t key) {
  const Range run = keys.all.run_from(key, kKeys, job.shared_keys);
  return {static_cast<int32_t>(run.begin), static_cast<int32_t>(run.end)};
}

SPLITCORE_DEVICE const KeySource& source_of(const AttentionJob& job, KeyTile tile) {
  return job.sources[tile.begin < job.shared_keys ? 0 : 1];
}

// Rows past the end of a tile repeat its last key, so nothing is read that is not in use.
SPLITCORE_DEVICE RowIndex key_index(const AttentionJob& job, const BlockKeys& keys, KeyTile tile,
                                    int row) {
  const int key = tile.begin + smaller(row, tile.size() - 1);
  if (tile.begin < job.shared_keys) return {0, keys.head, key};
  const int token = key - job.shared_keys;
  if (!job.paged) return {keys.sequence, keys.head, keys.kv_start + token};
  const SlotRun run = job.pages.run_from(keys.sequence, token);
  return {run.outer, keys.head, run.first_slot};
}

SPLITCORE_DEVICE RowIndex query_index(const AttentionJob& job, const BlockRow& row) {
  if (!row.is_used()) return {};
  const QueryRow& place = row.place;
  return {place.sequence, place.head, job.sequences[place.sequence].q_start + place.query};
}

// This block's share of the tasks.
SPLITCORE_DEVICE int first_task(const AttentionJob& job) {
  return job.worker_starts[block_index()];
}
SPLITCORE_DEVICE int end_task(const AttentionJob& job) {
  return job.worker_starts[block_index() + 1];
}

}  // namespace splitcore::cuda
