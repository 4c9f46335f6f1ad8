#include "split/cpu/run_split.h"

#include <algorithm>
#include <bit>

#include "runtime/arena.h"
#include "runtime/executor.h"
#include "runtime/thread_buffer.h"
#include "split/cpu/strided_matrix.h"

namespace splitcore {
namespace {

// A tile has about kTileBytes, but at least kMinTileRows rows, or kStagedRows if it is staged.
// These are tuned on shapes around the `features` and `many` benchmarks on Zen 3.
constexpr int64_t kTileBytes = 16 << 10;
constexpr int64_t kMinTileRows = 32;
constexpr int64_t kStagedRows = 64;
// This many rows stay in the first-level cache whatever their pitch.
constexpr int64_t kCacheWays = 8;

// The pitch of staged rows. Rows wider than a cache line are an odd number of lines apart, so that
// they spread over the cache's sets.
constexpr int64_t staged_pitch(int64_t width) {
  if (width <= kCacheLineBytes) return width;
  return (ceil_div(width, kCacheLineBytes) | 1) * kCacheLineBytes;
}

// Copies the workers' shares of one split. Tiles are read in place if the input is contiguous, and
// its rows are short or few enough not to evict each other from the cache. Otherwise each tile is
// staged: copied first to a buffer that belongs to the task.
class SplitRunner {
 public:
  SplitRunner(const SplitSchedule& schedule, const SplitKernels& kernels, const RawView& x,
              std::span<std::byte* const> outputs)
      : schedule_(schedule),
        kernels_(kernels),
        input_(x, schedule.row_axes),
        outputs_(outputs),
        in_place_(input_.is_contiguous() &&
                  (schedule.row_bytes() <= kMaxTiledBytes || schedule.rows <= kCacheWays)),
        streams_tiles_(schedule.streaming && in_place_ && schedule.groups.size() == 1 &&
                       kernels.stream_tiles != nullptr),
        tile_rows_(
            std::max(in_place_ ? kMinTileRows : kStagedRows, kTileBytes / schedule.row_bytes())) {}

  // The size of the staging buffer that each task needs.
  int64_t stage_bytes() const {
    if (in_place_) return 0;
    int64_t pitch = 0;
    for (const ColumnGroup& group : schedule_.groups) {
      if (!group.tiled) continue;
      pitch = std::max(pitch, staged_pitch(schedule_.columns_of(group.pieces).size()));
    }
    return round_up(pitch * tile_rows_, kCacheLineBytes);
  }

  // Copies one cell of the schedule's grid of workers. `stage` has room for stage_bytes().
  void run_share(int64_t share, std::byte* stage) const {
    const int64_t band = share % schedule_.column_bands();
    const Range columns{schedule_.column_cuts[band], schedule_.column_cuts[band + 1]};
    const Range rows =
        even_piece(schedule_.rows, schedule_.row_bands, share / schedule_.column_bands());
    const std::span<const ColumnGroup> groups = schedule_.groups_from(columns.begin);
    const int64_t rows_at_once = needs_no_tiling() ? rows.size() : tile_rows_;
    for (int64_t first = rows.begin; first < rows.end; first += rows_at_once) {
      const Range tile{first, std::min(first + rows_at_once, rows.end)};
      for (const ColumnGroup& group : groups) {
        const Range own = intersect(columns, schedule_.columns_of(group.pieces));
        if (own.empty()) break;
        if (group.tiled) {
          copy_tiled(tile, group.pieces, stage);
        } else {
          copy_untiled(tile, own);
        }
      }
    }
  }

 private:
  // True if one kernel call can take all of a share's rows, because the kernel reads the input in
  // order or divides it into tiles itself.
  bool needs_no_tiling() const {
    if (schedule_.groups.size() > 1 || !input_.is_contiguous()) return false;
    return !schedule_.groups.front().tiled || schedule_.strategy == SplitStrategy::kShuffle ||
           streams_tiles_;
  }

  // Describes a rectangle of the input for a kernel. The caller must set `from`.
  SplitBlock block_of(Range rows, Range columns, Range pieces) const {
    return {.from = nullptr,
            .pitch = input_.pitch(),
            .first_row = rows.begin,
            .rows = rows.size(),
            .begin = columns.begin,
            .end = columns.end,
            .pieces = pieces.size(),
            .edges = &schedule_.edges[pieces.begin],
            .outputs = &outputs_[pieces.begin]};
  }

  void copy_tiled(Range rows, Range pieces, std::byte* stage) const {
    const Range columns = schedule_.columns_of(pieces);
    SplitBlock block = block_of(rows, columns, pieces);
    if (in_place_) {
      block.from = input_.row(rows.begin) + columns.begin;
    } else {
      block.from = stage;
      block.pitch = staged_pitch(columns.size());
      input_.gather(kernels_, rows, columns, stage, block.pitch);
    }
    if (schedule_.strategy != SplitStrategy::kShuffle) {
      (streams_tiles_ ? kernels_.stream_tiles : kernels_.copy_tile)(block);
      return;
    }
    const int size_class = std::countr_zero(static_cast<uint64_t>(schedule_.edges[1]));
    const SplitKernel shuffle = kernels_.shuffle[block.pieces - 2][size_class];
    if (streams_tiles_) {
      kernels_.stream_shuffled(block, shuffle);
    } else {
      shuffle(block);
    }
  }

  void copy_untiled(Range rows, Range columns) const {
    const std::vector<int64_t>& edges = schedule_.edges;
    const Range pieces{std::ranges::upper_bound(edges, columns.begin) - edges.begin() - 1,
                       std::ranges::lower_bound(edges, columns.end) - edges.begin()};
    if (input_.has_contiguous_rows() && schedule_.strategy != SplitStrategy::kElements) {
      const SplitKernel copy = schedule_.streaming ? kernels_.stream_rows : kernels_.copy_rows;
      input_.for_each_run(rows, [&](Range run) {
        SplitBlock block = block_of(run, columns, pieces);
        block.from = input_.row(run.begin) + columns.begin;
        copy(block);
      });
      return;
    }
    for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
      const Range whole = schedule_.columns_of({piece, piece + 1});
      const Range own = intersect(columns, whole);
      std::byte* const to = outputs_[piece] + rows.begin * whole.size() + (own.begin - whole.begin);
      input_.gather(kernels_, rows, own, to, whole.size());
    }
  }

  const SplitSchedule& schedule_;
  const SplitKernels& kernels_;
  StridedMatrix input_;
  std::span<std::byte* const> outputs_;
  bool in_place_;  // True if tiles are read from the input, and not staged.
  bool streams_tiles_;
  int64_t tile_rows_;
};

}  // namespace

void run_split(const SplitSchedule& schedule, const SplitKernels& kernels, const RawView& x,
               std::span<std::byte* const> outputs, Executor& executor) {
  if (schedule.strategy == SplitStrategy::kEmpty) return;
  const SplitRunner runner(schedule, kernels, x, outputs);
  const int64_t shares = schedule.row_bands * schedule.column_bands();
  const int tasks = task_count(executor, shares);
  const int64_t stage_bytes = runner.stage_bytes();
  const ThreadBuffer buffer(tasks * stage_bytes + kCacheLineBytes);
  auto* const stages = Arena(buffer.data()).take<std::byte>(tasks * stage_bytes);
  run_tasks(executor, tasks, [&](int task) {
    for (int64_t share = task; share < shares; share += tasks) {
      runner.run_share(share, stages + task * stage_bytes);
    }
  });
}

}  // namespace splitcore
