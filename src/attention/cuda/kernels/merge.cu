// The kernel of the public `merge`. Each row goes to one warp, and each lane takes four columns at
// a time.
#include "attention/cuda/kernels/results.h"
#include "attention/cuda/kernels/start.h"
#include "attention/cuda/merge_job.h"
#include "runtime/cuda/launch.h"

namespace splitcore::cuda {
namespace {

// A row's index on each axis, from which `in` finds its address in any of the job's arrays.
struct RowPlace {
  SPLITCORE_DEVICE RowPlace(const MergeJob& job, int64_t row) {
    SPLITCORE_UNROLL
    for (int axis = 0; axis < kMergeAxes; ++axis) {
      index[axis] = row % job.sizes[axis];
      row /= job.sizes[axis];
    }
  }

  template <class Byte>
  SPLITCORE_DEVICE Byte* in(const MergeArray<Byte>& array) const {
    int64_t offset = 0;
    SPLITCORE_UNROLL
    for (int axis = 0; axis < kMergeAxes; ++axis) offset += index[axis] * array.strides_bytes[axis];
    return array.data + offset;
  }

  int64_t index[kMergeAxes];
};

// Reads four columns of a part's output, times `kAccumulatorScale`. Columns past the width are 0.
SPLITCORE_DEVICE Quad read_quad(const MergeJob& job, const MergePart& part, const RowPlace& place,
                                int column) {
  const std::byte* const row = place.in(part.out);
  Quad values{};
  SPLITCORE_UNROLL
  for (int index = 0; index < 4; ++index) {
    if (column + index >= job.out_format.width) break;
    values.at[index] =
        kAccumulatorScale *
        read_float(job.part_dtype, row + (column + index) * part.element_stride_bytes);
  }
  return values;
}

SPLITCORE_KERNEL(kBlockThreads, 1) void merge(SPLITCORE_ARGUMENT MergeJob job) {
  for (int64_t row = grid_warp_index(); row < job.rows; row += grid_warp_count()) {
    const RowPlace place(job, row);
    for (int column = 4 * lane_index(); column < job.out_format.width; column += 4 * kWarpLanes) {
      MergedQuad merged;
      for (const MergePart* part = job.parts; part != job.parts + job.part_count; ++part) {
        merged.absorb(SoftmaxState::of_part(load<float>(place.in(part->lse))),
                      read_quad(job, *part, place, column));
      }
      store_quad(job.out_format, place.in(job.out), column, merged.accumulator,
                 merged.state.normaliser() / kAccumulatorScale);
      if (column == 0 && job.lse.data != nullptr) store(place.in(job.lse), merged.state.lse());
    }
  }
}

}  // namespace

void start_merge(Launch launch, const MergeJob& job) { start_kernel(merge, launch, job); }

}  // namespace splitcore::cuda
