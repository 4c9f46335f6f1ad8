// Ascend's split planner tries its strategies in a fixed order, and takes the first that applies.
// Every threshold in this file is Ascend's own.
#include "ascend/split_plan.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <utility>

#include "core/check.h"

namespace splitcore::ascend {
namespace {

constexpr int64_t kMostCopyCores = 72;
constexpr int64_t kAlignBytes = 32;
constexpr int64_t kWideBytes = 128;

// The tensor as a matrix. The axes before the split axis make the rows, and each piece is a range
// of columns.
struct Matrix {
  explicit Matrix(const SplitProblem& problem)
      : sizes(problem.sizes),
        element_bytes(problem.element_bytes),
        aligned(kAlignBytes / element_bytes),
        rows(product(std::span(problem.shape).first(problem.axis))),
        inner(product(std::span(problem.shape).subspan(problem.axis + 1))),
        length(problem.shape[problem.axis]),
        columns(length * inner),
        bytes(rows * columns * element_bytes) {
    int64_t end = 0;
    for (const int64_t size : sizes) piece_ends.push_back(end += size * inner);
  }

  int64_t pieces() const { return std::ssize(sizes); }

  const std::vector<int64_t>& sizes;
  int64_t element_bytes;
  int64_t aligned;  // The number of elements in kAlignBytes.
  int64_t rows;
  int64_t inner;   // The columns for each index of the split axis.
  int64_t length;  // The size of the split axis.
  int64_t columns;
  int64_t bytes;
  std::vector<int64_t> piece_ends;  // In columns.
};

// The result is exact for values up to 2^52.
int64_t floor_sqrt(int64_t value) {
  return static_cast<int64_t>(std::sqrt(static_cast<double>(value)));
}

AscendTiling tiles_of(int64_t total, int64_t size) {
  const int64_t count = ceil_div(total, size);
  return {size, count, total - (count - 1) * size};
}

AscendBands bands_of(int64_t total, int64_t count) {
  return {count, ceil_div(total, count), total / count, total % count == 0 ? count : total % count};
}

// Plans `threads_whole` or `threads_shared`, for sizes that are not all equal. Returns nothing if
// the tensor is too large, the pieces are too few or too many, or they would load the cores
// unevenly.
std::optional<AscendSplitPlan> plan_threads(const Matrix& x, int64_t cores) {
  const int64_t pieces = x.pieces();
  if (pieces <= cores / 4 || pieces > 128 || x.bytes > 131072 * cores) return std::nullopt;
  std::vector<int64_t> totals(cores);
  for (int64_t piece = 0; piece < pieces; ++piece) totals[piece % cores] += x.sizes[piece];
  std::erase(totals, 0);
  const auto [least, most] = std::ranges::minmax(totals);
  const bool few = pieces <= cores / 2;
  const int64_t cores_per_piece = few ? cores / pieces : 1;
  // The order of these two tests matters. An empty tensor's axis may be long enough to overflow the
  // second, but an empty tensor always fails the first.
  const bool skewed = x.rows * x.inner * (most - least) / cores_per_piece >= 1024 &&
                      most * cores / x.length / cores_per_piece >= 2;
  if (skewed) return std::nullopt;
  if (!few || x.rows * x.inner * most <= 1024) {
    return AscendSplitPlan{"threads_whole", std::min(pieces, cores), x.piece_ends};
  }
  std::vector<int64_t> ends;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const int64_t width = x.sizes[piece] * x.inner;
    for (int64_t core = 1; core <= cores_per_piece; ++core) {
      ends.push_back(x.piece_ends[piece] - width +
                     std::min(width, core * ceil_div(width, cores_per_piece)));
    }
  }
  return AscendSplitPlan{"threads_shared", pieces * cores_per_piece, std::move(ends)};
}

struct TileShape {
  int64_t rows;
  int64_t pieces;
  int64_t columns;
};

// Chooses the tile for equal pieces from the size of a core's buffer. If the buffer has no room for
// a tile, some side of the result is below 1.
TileShape equal_tile(const Matrix& x, bool copy, int64_t buffer_bytes) {
  const auto align_down = [&](int64_t count) {
    return count < x.aligned ? count : count / x.aligned * x.aligned;
  };
  const int64_t width = x.columns / x.pieces();
  const int64_t room = buffer_bytes / (2 * x.element_bytes);
  if (width > room) return {1, 1, align_down(room)};
  const int64_t padded = round_up(width, x.aligned);
  const int64_t gather_room = std::max<int64_t>(buffer_bytes / 2 - 256, 0) / (2 * x.element_bytes);
  const int64_t side = floor_sqrt(copy ? room / padded : gather_room / width);
  const int64_t rows = std::min(x.rows, align_down(side));
  int64_t pieces = std::min(x.pieces(), copy ? side : side - 1);
  if (!copy && x.element_bytes <= 2 && rows > 0) {
    pieces = std::min(pieces, 65534 / x.element_bytes / (rows * padded));
  }
  return {rows, pieces, width};
}

// Plans `equal_copy`, or `equal_gather` for narrow pieces.
AscendSplitPlan plan_equal(const Matrix& x, int64_t cores, int64_t buffer_bytes) {
  const int64_t width = x.columns / x.pieces();
  const bool copy = x.pieces() == 1 || width * x.element_bytes >= kWideBytes;
  const TileShape tile = equal_tile(x, copy, buffer_bytes);
  if (std::min({tile.rows, tile.pieces, tile.columns}) < 1) {
    fail("buffer_bytes is ", buffer_bytes, ", which gives no tile for pieces ", width,
         " elements wide; expected the size of a core's buffer, such as 253952");
  }
  const AscendTiling rows = tiles_of(x.rows, tile.rows);
  const AscendTiling pieces = tiles_of(x.pieces(), tile.pieces);
  const AscendTiling columns = tiles_of(width, tile.columns);
  const int64_t tiles = rows.count * pieces.count * columns.count;
  const int64_t used = std::min(tiles, cores);
  return {.strategy = copy ? "equal_copy" : "equal_gather",
          .used_cores = used,
          .row_tiles = rows,
          .piece_tiles = pieces,
          .column_tiles = columns,
          .tiles_per_core = tiles / used,
          .extra_tiles = tiles % used};
}

// Chooses the grid's number of row bands. The number of column bands is then `cores` divided by it.
// If a grid uses every core, its rank is the size of its largest cell minus that of its smallest.
// Otherwise its rank is the size of its largest cell. The lowest rank wins, and a tie goes to the
// grid with fewer column bands.
int64_t choose_row_bands(const Matrix& x, int64_t cores) {
  const int64_t vectors = ceil_div(x.columns * x.element_bytes, 512);
  std::vector<int64_t> candidates;
  for (int64_t factor = 1; (factor - 1) * (factor - 1) < cores; ++factor) {
    candidates.insert(candidates.end(), {factor, cores / factor});
  }
  std::ranges::sort(candidates);
  int64_t best = 0;
  std::pair<int64_t, int64_t> best_rank;
  for (const int64_t down : candidates) {
    const int64_t across = cores / down;
    if (down > x.rows || across > vectors) continue;
    if (best > 0 && x.rows / down < x.aligned && x.aligned < x.rows) continue;
    if (down == 2 && x.pieces() > 4096 && x.rows >= 64) return down;
    const int64_t smallest = down * across == cores ? (x.rows / down) * (vectors / across) : 0;
    const std::pair rank(ceil_div(x.rows, down) * ceil_div(vectors, across) - smallest, across);
    if (best == 0 || rank < best_rank) {
      best = down;
      best_rank = rank;
    }
  }
  return best;
}

// Whether the grid suits `grid_copy` rather than `grid_gather`. The edges of the pieces and of the
// column bands cut each row into runs. `grid_copy` needs nearly all runs to be wider than
// kWideBytes, and nearly all to have more than `large_bytes` over the rows of one band.
bool suits_copies(const Matrix& x, const AscendBands& rows, const std::vector<int64_t>& band_ends) {
  std::vector<int64_t> edges(x.piece_ends.size() + band_ends.size());
  std::ranges::merge(x.piece_ends, band_ends, edges.begin());
  const int64_t large_bytes = x.rows == 1 ? 24576 : 49152;
  int64_t runs = 0;
  int64_t wide = 0;
  int64_t large = 0;
  int64_t begin = 0;
  for (const int64_t end : edges) {
    const int64_t bytes = (end - std::exchange(begin, end)) * x.element_bytes;
    if (bytes > 0) ++runs;
    if (bytes > kWideBytes) ++wide;
    if (bytes * rows.large > large_bytes) large += rows.large_count;
    if (bytes * rows.small > large_bytes) large += rows.count - rows.large_count;
  }
  const int64_t tenths = x.rows == 1 ? 8 : 9;
  return 10 * wide > tenths * runs && 10 * large > tenths * runs * rows.count;
}

// Plans `grid_copy` or `grid_gather`, in which each core takes one band of the rows and one band of
// the columns.
AscendSplitPlan plan_grid(const Matrix& x, int64_t most_cores) {
  const int64_t cores = std::min(most_cores, ceil_div(x.bytes, 8192));
  const AscendBands rows = bands_of(x.rows, choose_row_bands(x, cores));
  const AscendBands columns = bands_of(x.columns, cores / rows.count);
  std::vector<int64_t> band_ends;
  std::vector<int64_t> first_piece{0};
  std::vector<int64_t> last_piece;
  for (int64_t band = 0; band < columns.count; ++band) {
    const int64_t end = band_ends.emplace_back(even_piece(x.columns, columns.count, band).end);
    const int64_t last = std::ranges::lower_bound(x.piece_ends, end) - x.piece_ends.begin();
    last_piece.push_back(last);
    if (end < x.columns) first_piece.push_back(x.piece_ends[last] == end ? last + 1 : last);
  }
  return {.strategy = suits_copies(x, rows, band_ends) ? "grid_copy" : "grid_gather",
          .used_cores = rows.count * columns.count,
          .row_bands = rows,
          .column_bands = columns,
          .first_piece = std::move(first_piece),
          .last_piece = std::move(last_piece)};
}

}  // namespace

AscendSplitPlan plan_ascend_split(const SplitProblem& problem, bool by_count, int64_t cores,
                                  int64_t buffer_bytes) {
  const Matrix x(problem);
  const bool equal = std::ranges::adjacent_find(x.sizes, std::not_equal_to()) == x.sizes.end();
  if (!equal) {
    if (std::optional<AscendSplitPlan> plan = plan_threads(x, cores)) return std::move(*plan);
  }
  if (x.bytes == 0) return {"empty"};
  const int64_t copy_cores = std::min(cores, kMostCopyCores);
  if (by_count || (equal && x.pieces() > 1)) return plan_equal(x, copy_cores, buffer_bytes);
  if (const auto whole = std::ranges::find(x.sizes, x.length); whole != x.sizes.end()) {
    const int64_t used = std::min(copy_cores, ceil_div(x.bytes, 512));
    return {.strategy = "flat_copy",
            .used_cores = used,
            .piece = whole - x.sizes.begin(),
            .element_bands = bands_of(x.rows * x.columns, used)};
  }
  return plan_grid(x, copy_cores);
}

}  // namespace splitcore::ascend
