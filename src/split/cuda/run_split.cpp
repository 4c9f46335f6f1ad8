#include "split/cuda/run_split.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "runtime/cuda/gpu_memory.h"
#include "runtime/cuda/thread_block.h"
#include "split/cuda/split_job.h"

namespace splitcore::cuda {
namespace {

constexpr int64_t kVectorBytes = 16;
// Pieces count as wide if their rows have this many bytes on average. GPU memory is written in
// sectors of 32 bytes, and one row of a wide piece fills most of the sectors that it touches.
constexpr int64_t kWidePieceBytes = 128;
// The usual width of a tile. It is less if the input's rows are narrower, and more if the input has
// too few rows to fill a tile.
constexpr int64_t kTileRowBytes = 256;

// The largest power of two, up to `kVectorBytes`, that divides all the addresses and sizes whose
// bitwise or is `bits`.
int32_t alignment_of(int64_t bits) {
  return 1 << std::countr_zero(static_cast<uint64_t>(bits | kVectorBytes));
}

int64_t stride_bits(const FusedAxes& fused) {
  int64_t bits = 0;
  for (const FusedAxes::Axis& axis : fused.axes()) bits |= axis.size > 1 ? axis.stride_bytes : 0;
  return bits;
}

// Chooses the direct or the tiled kernel, and sets the job's `unit_bytes` and any tile size. The
// direct kernel is for strided or small inputs, and for wide pieces that can be copied 16 bytes at
// a time.
void choose_kernel(std::span<const SplitPiece> pieces, SplitJob& job) {
  job.has_dense_rows = job.column_axes.is_dense(job.element_bytes);
  int64_t input_bits =
      reinterpret_cast<intptr_t>(job.x) | stride_bits(job.row_axes) | job.row_bytes;
  if (!job.has_dense_rows) input_bits |= job.element_bytes | stride_bits(job.column_axes);
  int64_t output_bits = 0;
  for (const SplitPiece& piece : pieces) {
    output_bits |= piece.edge | reinterpret_cast<intptr_t>(piece.out);
  }
  job.unit_bytes = alignment_of(input_bits | output_bits);

  const bool is_wide = job.row_bytes / job.pieces >= kWidePieceBytes;
  const bool is_small = job.rows * job.row_bytes <= kSplitTileBytes;
  if (!job.has_dense_rows || is_small || (is_wide && job.unit_bytes == kVectorBytes)) return;
  const int64_t widest =
      std::max(kTileRowBytes, kSplitTileBytes / job.rows / kVectorBytes * kVectorBytes);
  job.tile_bytes = static_cast<int32_t>(std::min(job.row_bytes, widest));
  job.tile_rows = static_cast<int32_t>(
      std::min<int64_t>({job.rows, kSplitTileBytes / job.tile_bytes, kSplitTileRows}));
  job.loads_vectors = alignment_of(input_bits) == kVectorBytes;
}

}  // namespace

void run_split(const SplitSchedule& schedule, const RawView& x, std::span<std::byte* const> outputs,
               Queue queue) {
  if (schedule.strategy == SplitStrategy::kEmpty) return;
  std::vector<SplitPiece> pieces(schedule.edges.size());
  for (size_t index = 0; index < pieces.size(); ++index) {
    pieces[index] = {schedule.edges[index], index < outputs.size() ? outputs[index] : nullptr};
  }
  SplitJob job{.x = static_cast<const std::byte*>(x.data),
               .row_axes = {x, {0, schedule.row_axes}},
               .column_axes = {x, {schedule.row_axes, std::ssize(x.shape)}},
               .element_bytes = x.element_bytes,
               .rows = schedule.rows,
               .row_bytes = schedule.row_bytes(),
               .pieces = static_cast<int32_t>(schedule.pieces())};
  choose_kernel(pieces, job);

  std::optional<GpuTable<SplitPiece>> table;
  if (job.pieces <= SplitJob::kFewPieces) {
    std::ranges::copy(pieces, job.few);
  } else {
    job.many = table.emplace(queue, pieces).data();
  }
  const int64_t blocks = job.tile_rows > 0 ? job.tiles()
                                           : ceil_div(job.rows * job.row_bytes / job.unit_bytes,
                                                      kBlockThreads * kSplitUnitsPerThread);
  backend().split(Launch::over(blocks, queue), job);
}

}  // namespace splitcore::cuda
