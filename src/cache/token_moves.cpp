#include "cache/token_moves.h"

#include <algorithm>

#include "core/check.h"
#include "core/check_lengths.h"
#include "core/stated_limits.h"
#include "runtime/placement.h"

namespace splitcore {
namespace {

// Checks the number of new tokens in each sequence, and returns the number of sequences.
int64_t check_new_lengths(const NewTokens& tokens, const RowArray& source) {
  const bool packed = tokens.layout == Layout::kThd && tokens.lens;
  const int64_t batch = packed ? std::ssize(*tokens.lens) : source.batch;
  check_between("the batch size", batch, 0, kMaxBatch);
  if (tokens.lens) check_lengths("lens", *tokens.lens, batch, std::min(source.tokens, kMaxTokens));
  if (packed) check_total("lens", *tokens.lens, source.tokens);
  return batch;
}

std::vector<TokenMove> moves_from_starts(const KvCache& cache, const NewTokens& tokens,
                                         const RowArray& source, const RowArray& target) {
  const bool varlen = tokens.layout == Layout::kThd;
  if (varlen && !tokens.lens) fail("lens is missing; expected it for layout 'thd'");
  const int64_t batch = check_new_lengths(tokens, source);

  std::optional<PageTable> pages;
  if (cache.page_table) {
    check_on_cpu("page_table", *cache.page_table);
    pages = check_page_table(*cache.page_table, batch, target.tokens);
  } else if (target.batch != batch) {
    fail("k_cache has batch size ", target.batch, "; expected ", batch, ", or a page_table");
  }
  const int64_t capacity = pages ? capacity_of(*pages) : target.tokens;
  check_lengths("starts", tokens.starts, batch, capacity);

  std::vector<TokenMove> moves;
  int64_t from = 0;
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    const int64_t start = tokens.starts[sequence];
    const Range positions{start, start + (tokens.lens ? (*tokens.lens)[sequence] : source.tokens)};
    if (positions.end > capacity) {
      fail("sequence ", sequence, " would grow to ", positions.end,
           " tokens from its entry in starts; expected at most the capacity of ", capacity);
    }
    if (pages) check_page_ids(*pages, sequence, positions, target.batch);
    if (!varlen) from = 0;
    TokenAddressing{pages ? &*pages : nullptr, sequence}.for_each_run(positions, [&](SlotRun to) {
      moves.push_back({{sequence, from, to.count}, to});
      from += to.count;
    });
  }
  return moves;
}

// Checks the dtype and shape of `slots`, and views it with a row for each row of k's batch.
RowArray check_slots(const TensorView& slots, Layout layout, const RowArray& source) {
  check_on_cpu("slots", slots);
  check_tensor("slots", slots, {DType::kInt32, DType::kInt64});
  const Dims& shape = slots.shape;
  if (shape.rank() == 1 && shape[0] == source.batch * source.tokens) {
    RowArray rows = as_rows(slots, {.batch = -1, .head = -1, .token = -1, .element = 0});
    rows.batch_stride_bytes = source.batch > 1 ? source.tokens * rows.element_stride_bytes : 0;
    return rows;
  }
  if (layout == Layout::kThd) {
    fail("slots has shape ", shape, "; expected [", source.tokens, "], for each token of k");
  }
  if (shape.rank() != 2 || shape[0] != source.batch || shape[1] != source.tokens) {
    fail("slots has shape ", shape, "; expected [", source.batch, ", ", source.tokens, "] or [",
         source.batch * source.tokens, "], for each token of k");
  }
  return as_rows(slots, {.batch = 0, .head = -1, .token = -1, .element = 1});
}

// Whether `next` begins at the slot after the end of `run`.
bool is_continued_by(const SlotRun& run, const SlotRun& next) {
  return next.outer == run.outer && next.first_slot == run.first_slot + run.count;
}

std::vector<TokenMove> moves_from_slots(const NewTokens& tokens, const RowArray& source,
                                        const RowArray& target) {
  check_new_lengths(tokens, source);
  check_between("the number of new tokens", source.tokens, 0, kMaxTokens);
  const RowArray slots = check_slots(*tokens.slots, tokens.layout, source);
  const bool padded = tokens.layout != Layout::kThd && tokens.lens;

  std::vector<TokenMove> moves;
  for (int64_t row = 0; row < source.batch; ++row) {
    const int64_t count = padded ? (*tokens.lens)[row] : source.tokens;
    for (int64_t token = 0; token < count; ++token) {
      const int64_t slot =
          read_integer(slots.dtype, slots.row(row, 0, 0) + token * slots.element_stride_bytes);
      if (slot < 0) continue;
      if (target.tokens == 0 || slot / target.tokens >= target.batch) {
        fail("slots has ", slot, " for token ", row * source.tokens + token,
             "; expected less than the cache's ", target.batch * target.tokens, " slots");
      }
      const TokenMove move{{row, token, 1}, {slot / target.tokens, slot % target.tokens, 1}};
      if (!moves.empty() && is_continued_by(moves.back().from, move.from) &&
          is_continued_by(moves.back().to, move.to)) {
        ++moves.back().from.count;
        ++moves.back().to.count;
      } else {
        moves.push_back(move);
      }
    }
  }
  return moves;
}

}  // namespace

std::vector<TokenMove> list_moves(const KvCache& cache, const NewTokens& tokens,
                                  const RowArray& source, const RowArray& target) {
  if (!tokens.slots) return moves_from_starts(cache, tokens, source, target);
  if (cache.page_table || !tokens.starts.empty()) {
    fail(cache.page_table ? "page_table" : "starts", " is given with slots; expected only one");
  }
  return moves_from_slots(tokens, source, target);
}

std::optional<SlotRun> find_repeated_slot(std::vector<TokenMove> moves) {
  std::ranges::sort(moves, {}, [](const TokenMove& move) {
    return std::pair(move.to.outer, move.to.first_slot);
  });
  for (size_t index = 1; index < moves.size(); ++index) {
    const SlotRun& before = moves[index - 1].to;
    const SlotRun& after = moves[index].to;
    if (before.outer == after.outer && before.first_slot + before.count > after.first_slot) {
      return after;
    }
  }
  return std::nullopt;
}

}  // namespace splitcore
