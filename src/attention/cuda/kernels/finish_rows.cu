// Writes the rows that the attention kernel leaves unfinished. It merges the parts of split rows,
// and fills the blank rows, which are padding or belong to refused sequences. Each row goes to one
// warp.
#include "attention/cuda/kernels/results.h"
#include "attention/cuda/kernels/start.h"
#include "runtime/cuda/launch.h"

namespace splitcore::cuda {
namespace {

SPLITCORE_DEVICE void absorb(const AttentionJob& job, const JobPartials& rows, int64_t row,
                             int column, MergedQuad& merged) {
  merged.absorb(rows.states[row],
                load<Quad>(rows.accumulator + row * job.partial_format.width + column));
}

// Merges the parts of one row in key order. The main pass starts from the row's result over the
// shared prefix, if it has one, and writes the output. The cascade pass stores the row's result
// over the shared prefix in the workspace. Each lane takes four columns at a time and merges the
// softmax states itself, so no lane waits for another.
SPLITCORE_DEVICE void merge_row(const AttentionJob& job, const TaskMerge& merge, int row) {
  const QueryRow place = row_of(job, merge, row);
  const JobSequence& sequence = job.sequences[place.sequence];
  if (!has_query(sequence, place.query)) return;
  const int64_t cascade_row = sequence.cascade_row(place, job.out.heads);
  for (int column = 4 * lane_index(); column < job.out_format.width; column += 4 * kWarpLanes) {
    MergedQuad merged;
    if (job.cascade_queries == nullptr && sequence.in_cascade()) {
      absorb(job, job.cascade_rows, cascade_row, column, merged);
    }
    SPLITCORE_UNROLL_BY(4)
    for (int64_t part = 0; part < merge.parts; ++part) {
      absorb(job, job.parts, merge.first_partial_row + part * merge.rows + row, column, merged);
    }
    const bool is_final = job.cascade_queries == nullptr;
    const RowTarget target =
        is_final ? output_target(job, place, merged.state, column == 0)
                 : partial_target(job, job.cascade_rows, cascade_row, merged.state, column == 0);
    store_quad(is_final ? job.out_format : job.partial_format, target.row, column,
               merged.accumulator, target.factor);
  }
}

// Fills blank rows of sequence `index`: row `slice`, and every `slices`-th row after it. Padding
// gets zeros and an lse of minus infinity. A refused sequence gets NaN in both.
SPLITCORE_DEVICE void fill_blank_rows(const AttentionJob& job, int64_t index, int64_t slice,
                                      int64_t slices) {
  const JobSequence& sequence = job.sequences[index];
  const int64_t queries = sequence.band.queries();
  const Range slots =
      job.varlen ? Range{sequence.q_start, sequence.q_start + queries} : Range{0, job.out.tokens};
  const int64_t used = sequence.refused ? 0 : queries;
  const int64_t blanks = slots.size() - used;
  const float value = sequence.refused ? kNaN : 0;
  const float lse = sequence.refused ? kNaN : kMinusInfinity;
  for (int64_t row = slice; row < job.out.heads * blanks; row += slices) {
    const int64_t head = row / blanks;
    const int64_t gap = slots.begin + row % blanks;
    const int64_t slot = gap < sequence.q_start ? gap : gap + used;
    if (job.lse.data != nullptr && lane_index() == 0) {
      store(job.lse.row(index, head, slot), lse);
    }
    for (int column = 4 * lane_index(); column < job.out_format.width; column += 4 * kWarpLanes) {
      store_quad(job.out_format, job.out.row(index, head, slot), column,
                 {value, value, value, value}, 1);
    }
  }
}

SPLITCORE_KERNEL(kBlockThreads, 1) void finish_rows(SPLITCORE_ARGUMENT AttentionJob job) {
  const int64_t warps = grid_warp_count();
  for (int64_t unit = grid_warp_index(); unit < job.merge_count * job.most_merge_rows;
       unit += warps) {
    const TaskMerge& merge = job.merges[unit / job.most_merge_rows];
    const auto row = static_cast<int>(unit % job.most_merge_rows);
    if (row < merge.rows) merge_row(job, merge, row);
  }
  if (!job.has_blank_rows) return;
  const int64_t slices = larger<int64_t>(warps / job.batch, 1);
  for (int64_t unit = grid_warp_index(); unit < job.batch * slices; unit += warps) {
    fill_blank_rows(job, unit / slices, unit % slices, slices);
  }
}

}  // namespace

void start_row_finish(Launch launch, const AttentionJob& job) {
  start_kernel(finish_rows, launch, job);
}

}  // namespace splitcore::cuda
