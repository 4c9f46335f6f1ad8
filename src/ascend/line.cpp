#include "ascend/line.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/stated_limits.h"

namespace splitcore::ascend {
namespace {

// Ascend's cost of a tile with this many rows and keys.
int64_t tile_cost(int64_t rows, int64_t keys) {
  return 6 * ceil_div(rows, 16) + 10 * ceil_div(keys, 64);
}

// Cuts each KV head's rows into blocks of `tiles.rows`. A head without rows gets one empty block.
std::vector<RowBlock> grid_blocks(const Problem& problem, const AscendTiles& tiles) {
  check_between("tile_rows", tiles.rows, 1, kMaxTokens);
  check_between("tile_keys", tiles.keys, 1, kMaxTokens);
  const int64_t group = problem.q_heads / problem.kv_heads;
  const auto block_count = [&](int64_t queries) {
    return std::clamp<int64_t>(ceil_div(queries * group, tiles.rows), 1, kMaxAscendBlocks + 1);
  };
  int64_t count = 0;
  for (const int64_t queries : problem.q_lens) {
    count += problem.kv_heads * block_count(queries);
    if (count > kMaxAscendBlocks) {
      fail("the queries and heads fill more than ", kMaxAscendBlocks,
           " of Ascend's row blocks; expected at most that many");
    }
  }
  std::vector<RowBlock> blocks;
  blocks.reserve(count);
  for (int32_t sequence = 0; sequence < std::ssize(problem.q_lens); ++sequence) {
    const int64_t queries = problem.q_lens[sequence];
    for (int32_t head = 0; head < problem.kv_heads; ++head) {
      for (int64_t index = 0; index < block_count(queries); ++index) {
        const int64_t first_row = index * tiles.rows;
        const int64_t rows = std::min(tiles.rows, queries * group - first_row);
        blocks.push_back({.sequence = sequence,
                          .first_head = head,
                          .rows = static_cast<int32_t>(rows),
                          .first_row = first_row});
      }
    }
  }
  return blocks;
}

// The queries that a block holds in head-major order. A block with rows of several query heads
// counts as holding every query.
Range head_major_queries(const RowBlock& block, int64_t queries) {
  const int64_t first = block.first_row % queries;
  return first + block.rows <= queries ? Range{first, first + block.rows} : Range{0, queries};
}

}  // namespace

Range blocks_of_head(const Line& line, int64_t block) {
  const auto head = [&](int64_t index) {
    return std::pair(line.block(index).sequence, line.block(index).first_head);
  };
  const Range all{0, line.end().block};
  return {partition_point(all, [&](int64_t index) { return head(index) < head(block); }),
          partition_point(all, [&](int64_t index) { return head(index) <= head(block); })};
}

AscendLine::AscendLine(const Problem& problem, const AscendTiles& tiles)
    : Line(grid_blocks(problem, tiles)),
      problem_(problem),
      tiles_(tiles),
      left_edge_(problem.mask),
      right_edge_(problem.mask) {
  left_edge_.right = right_edge_.left = Mask::kUnbounded;
  for (int64_t index = 0; index < end().block; ++index) {
    const RowBlock& rows = block(index);
    Charges charges{.units = key_blocks(rows).size()};
    if (const int64_t last = charges.units - 1; last >= 0) {
      charges.all_units = last * tile_cost(rows.rows, tiles.keys) +
                          tile_cost(rows.rows, keys_of(rows, {last, last + 1}).size());
    }
    charge_next(charges);
  }
}

int64_t AscendLine::cost_within_block(Cut cut) const {
  return cut.unit == 0 ? 0 : cut.unit * tile_cost(block(cut.block).rows, tiles_.keys);
}

int64_t AscendLine::keys_in(int64_t sequence) const {
  return problem_.shared_prefix_len + problem_.kv_lens[sequence];
}

Range AscendLine::key_blocks(const RowBlock& block) const {
  if (block.rows == 0) return {};
  const int64_t all_queries = problem_.q_lens[block.sequence];
  const Range queries = tiles_.head_major ? head_major_queries(block, all_queries)
                                          : block.queries(problem_.q_heads / problem_.kv_heads);
  const auto within = [&](const Mask& edge) {
    const Band band(edge, block.sequence, all_queries, keys_in(block.sequence));
    return band.coverage(queries).by_any.window;
  };
  const Range keys = intersect(within(left_edge_), within(right_edge_));
  if (keys.empty()) return {};
  return {keys.begin / tiles_.keys, ceil_div(keys.end, tiles_.keys)};
}

Range AscendLine::keys_of(const RowBlock& block, Range tiles) const {
  const int64_t first = key_blocks(block).begin;
  return {(first + tiles.begin) * tiles_.keys,
          std::min((first + tiles.end) * tiles_.keys, keys_in(block.sequence))};
}

}  // namespace splitcore::ascend
