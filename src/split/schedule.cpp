#include "split/schedule.h"

#include <algorithm>
#include <array>
#include <limits>

#include "split/kernels/kernel_table.h"

namespace splitcore {
namespace {

// These are tuned on shapes around the `qkv`, `features` and `many` benchmarks on Zen 3.
constexpr int64_t kSmallBytes = 1024;          // The largest input for kElements.
constexpr int64_t kWidePieceBytes = 256;       // Narrower pieces are tiled.
constexpr int64_t kGroupBytes = 1024;          // The widest tiled group that group_by_width makes.
constexpr int64_t kWorkerBytes = 128 << 10;    // The least input that is worth a worker.
constexpr int64_t kStreamingBytes = 16 << 20;  // The least input whose stores bypass the cache.
// The fixed cost of each piece, as the number of bytes that could be copied in the same time.
constexpr int64_t kPieceCostBytes = 256;

// Sets the schedule's rows and edges. If only one piece has any bytes, the split is a plain copy,
// and the whole input counts as one row.
void fuse_axes(const SplitProblem& problem, SplitSchedule& schedule) {
  const std::span shape(problem.shape);
  const int64_t bytes_per_index = product(shape.subspan(problem.axis + 1)) * problem.element_bytes;
  schedule.row_axes = problem.axis;
  schedule.rows = product(shape.first(problem.axis));
  schedule.edges.reserve(problem.sizes.size() + 1);
  int64_t edge = 0;
  schedule.edges.push_back(edge);
  if (bytes_per_index == 0 || schedule.rows == 0) return;
  for (const int64_t size : problem.sizes) {
    if (size > 0) schedule.edges.push_back(edge += size * bytes_per_index);
  }
  if (schedule.pieces() == 1) {
    schedule.edges.back() *= schedule.rows;
    schedule.rows = 1;
    schedule.row_axes = 0;
  }
}

int64_t piece_bytes(const SplitSchedule& schedule, int64_t piece) {
  return schedule.edges[piece + 1] - schedule.edges[piece];
}

bool can_shuffle(const SplitSchedule& schedule) {
  const int64_t bytes = piece_bytes(schedule, 0);
  if (schedule.pieces() > kMaxShuffledPieces || bytes > kMaxShuffledBytes) return false;
  for (int64_t piece = 1; piece < schedule.pieces(); ++piece) {
    if (piece_bytes(schedule, piece) != bytes) return false;
  }
  return (bytes & (bytes - 1)) == 0;
}

// Divides the pieces into untiled groups of wide pieces, and tiled groups of narrow ones.
std::vector<ColumnGroup> group_by_width(const SplitSchedule& schedule) {
  std::vector<ColumnGroup> groups;
  for (int64_t first = 0, end = 0; first < schedule.pieces(); first = end) {
    const bool tiled = piece_bytes(schedule, first) < kWidePieceBytes;
    const auto joins = [&](int64_t piece) {
      if (piece_bytes(schedule, piece) >= kWidePieceBytes) return !tiled;
      return tiled && schedule.columns_of({first, piece + 1}).size() <= kGroupBytes;
    };
    for (end = first + 1; end < schedule.pieces() && joins(end);) ++end;
    groups.push_back({{first, end}, tiled});
  }
  return groups;
}

void choose_strategy(SplitSchedule& schedule) {
  const auto use_for_all = [&](SplitStrategy strategy, bool tiled) {
    schedule.strategy = strategy;
    schedule.groups = {{{0, schedule.pieces()}, tiled}};
  };
  if (schedule.rows == 1) {
    use_for_all(SplitStrategy::kFlat, false);
  } else if (schedule.rows * schedule.row_bytes() <= kSmallBytes) {
    use_for_all(SplitStrategy::kElements, false);
  } else if (can_shuffle(schedule)) {
    use_for_all(SplitStrategy::kShuffle, true);
  } else {
    schedule.groups = group_by_width(schedule);
    const auto tiled = std::ranges::count(schedule.groups, true, &ColumnGroup::tiled);
    if (tiled == 0) {
      schedule.strategy = SplitStrategy::kRows;
    } else if (schedule.row_bytes() <= kMaxTiledBytes) {
      use_for_all(SplitStrategy::kTiles, true);
    } else {
      const bool all_tiled = tiled == std::ssize(schedule.groups);
      schedule.strategy = all_tiled ? SplitStrategy::kTiles : SplitStrategy::kMixed;
    }
  }
}

// Returns the number of column bands that makes the largest worker's share cheapest. Whole rows are
// faster to read, so a larger number of bands is chosen only if it is 3% cheaper.
int64_t choose_column_bands(const SplitSchedule& schedule, int64_t workers) {
  const int64_t most = std::clamp<int64_t>(schedule.row_bytes() / kMaxTiledBytes, 1, workers);
  int64_t best = 1;
  int64_t least_cost = std::numeric_limits<int64_t>::max();
  for (int64_t bands = 1; bands <= most; ++bands) {
    const int64_t cost =
        ceil_div(schedule.rows, workers / bands) * ceil_div(schedule.row_bytes(), bands) +
        ceil_div(schedule.pieces(), bands) * kPieceCostBytes;
    if (cost + cost / 32 < least_cost) {
      least_cost = cost;
      best = bands;
    }
  }
  return best;
}

// Sets the grid of workers. Each cut moves back to the start of its tiled group or its element, and
// is dropped if it then meets the cut before it.
void choose_grid(int64_t workers, int64_t element_bytes, SplitSchedule& schedule) {
  const int64_t bands = choose_column_bands(schedule, workers);
  schedule.row_bands = std::min(workers / bands, schedule.rows);
  schedule.column_cuts.reserve(bands + 1);
  for (int64_t band = 1; band < bands; ++band) {
    int64_t cut = even_piece(schedule.row_bytes(), bands, band).begin;
    const ColumnGroup& group = schedule.groups_from(cut).front();
    cut = group.tiled ? schedule.edges[group.pieces.begin] : cut - cut % element_bytes;
    if (cut > schedule.column_cuts.back()) schedule.column_cuts.push_back(cut);
  }
  schedule.column_cuts.push_back(schedule.row_bytes());
}

}  // namespace

std::string_view name_of(SplitStrategy strategy) {
  constexpr std::array kNames = {"empty", "flat", "elements", "rows", "shuffle", "tiles", "mixed"};
  return kNames.at(static_cast<size_t>(strategy));
}

std::span<const ColumnGroup> SplitSchedule::groups_from(int64_t column) const {
  const auto ends_before = [&](const ColumnGroup& group) {
    return edges[group.pieces.end] <= column;
  };
  return {std::ranges::partition_point(groups, ends_before), groups.end()};
}

SplitSchedule schedule_split(const SplitProblem& problem, int64_t max_workers) {
  SplitSchedule schedule;
  schedule.column_cuts = {0};
  fuse_axes(problem, schedule);
  const int64_t bytes = schedule.rows * schedule.row_bytes();
  if (bytes == 0) return schedule;
  choose_strategy(schedule);
  schedule.streaming = bytes >= kStreamingBytes;
  choose_grid(std::clamp<int64_t>(bytes / kWorkerBytes, 1, max_workers), problem.element_bytes,
              schedule);
  return schedule;
}

}  // namespace splitcore
