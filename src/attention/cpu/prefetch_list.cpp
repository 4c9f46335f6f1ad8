#include "attention/cpu/prefetch_list.h"

#include <bit>

namespace splitcore {
namespace {

// True if V is the first columns of K, as in MLA. Prefetching K then brings V too.
bool values_lie_in_keys(const KvRows& rows) {
  return rows.v.data.data == rows.k.data.data && rows.v.data.width <= rows.k.data.width;
}

// True if each token, or each MX block of tokens, has scales of its own. Other scales are few, and
// stay in the cache.
bool has_per_token_scales(const StoredRows& rows) {
  return rows.scale && (rows.mx_axis || !rows.varies_by_column()) &&
         (rows.scale->token_stride_bytes != 0 || rows.scale->batch_stride_bytes != 0);
}

}  // namespace

PrefetchList::PrefetchList(Arena& arena, const Tiling& tiling)
    : kernels_(*tiling.set->rows),
      into_l1_(tiling.profile->prefetch.into_l1),
      chunks_(arena.take<int64_t>(kCapacity + kRowListSlack)) {}

void PrefetchList::fill_ahead(const KvSpan& current, const KvSpan& next, int ahead_keys) {
  if (current.heads.size() == 1) {
    fill({current.after_keys(ahead_keys), next.first_keys(ahead_keys)});
  } else if (heads_adjoin(current.source->k.data)) {
    // The heads are interleaved, so the next strip of all of them is one piece of memory.
    fill({next});
  } else {
    fill({current.after_heads(1), next.first_heads(1)});
  }
}

void PrefetchList::fill(std::initializer_list<KvSpan> spans) {
  count_ = taken_ = 0;
  for (const KvSpan& span : spans) {
    if (span.empty()) continue;
    add_operand(span.source->k, span);
    if (span.source->k_extra) add_operand(*span.source->k_extra, span);
  }
  for (const KvSpan& span : spans) {
    if (!span.empty() && !values_lie_in_keys(*span.source)) add_operand(span.source->v, span);
  }
}

void PrefetchList::add_query_rows(const RowArray& array, int64_t sequence, Range heads,
                                  Range slots) {
  if (slots.empty()) return;
  const SlotRun run{sequence, slots.begin, static_cast<int>(slots.size())};
  add_array(array, {.heads = heads, .slots = {&run, run.count}});
}

void PrefetchList::divide(int64_t kernel_calls, int chunks_now) {
  if (count_ % 2 != 0) add_chunks(chunks_[count_ - 1], 1, 0);  // The halves need equal lengths.
  const int64_t share = ceil_div(count_, kernel_calls);
  chunks_now_ = std::min<int64_t>(chunks_now, share / 6);
  chunks_per_call_ = share - 2 * chunks_now_;
}

void PrefetchList::add_operand(const StoredRows& rows, const KvSpan& span) {
  // The scales go first, because all of them are read before the first row is.
  if (has_per_token_scales(rows)) {
    add_array(*rows.scale, span,
              rows.mx_axis == BlockAxis::kTokens ? std::countr_zero(unsigned{kMxBlock}) : 0);
  }
  add_array(rows.data, span);
}

void PrefetchList::add_array(const RowArray& array, const KvSpan& span, int log2_slots_per_row) {
  if (array.width > 1 && !array.has_dense_rows()) return;
  const int64_t heads_together = heads_adjoin(array) ? span.heads.size() : 1;
  const int64_t bytes = (heads_together - 1) * array.head_stride_bytes + array.row_bytes();
  for (int64_t head = span.heads.begin; head < span.heads.end; head += heads_together) {
    span.slots.for_each([&](SlotRun run) {
      const int64_t first = run.first_slot >> log2_slots_per_row;
      const int64_t last = (run.first_slot + run.count - 1) >> log2_slots_per_row;
      add_rows(array.row(run.outer, head, first), bytes, last + 1 - first,
               array.token_stride_bytes);
    });
  }
}

inline void PrefetchList::add_rows(const std::byte* first, int64_t bytes, int64_t rows,
                                   int64_t stride) {
  if (stride == bytes) bytes *= std::exchange(rows, 1);
  const auto address = reinterpret_cast<intptr_t>(first);
  // A row that starts inside a cache line may touch one line more than its size needs.
  const int64_t chunks = ceil_div(bytes + address % kCacheLineBytes, kPrefetchChunkBytes);
  if (count_ + rows * chunks > kCapacity) return;
  if (chunks == 1) {
    add_chunks(address, rows, stride);
    return;
  }
  // A row's last chunk is moved back to end in the row's last line, so nothing after it is fetched.
  const int64_t last = std::max<int64_t>(bytes - 1 - kPrefetchChunkBytes + kCacheLineBytes, 0);
  for (int64_t row = 0; row < rows; ++row) {
    add_chunks(address + row * stride, chunks, kPrefetchChunkBytes);
    chunks_[count_ - 1] = address + row * stride + last;
  }
}

inline void PrefetchList::add_chunks(int64_t address, int64_t count, int64_t stride) {
  kernels_.fill_progression(chunks_ + count_, static_cast<int>(count), address, stride);
  count_ += count;
}

}  // namespace splitcore
