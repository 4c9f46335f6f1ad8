// Not public: what the adapters for other libraries need beyond `attention`.
#pragma once

#include <optional>

#include "splitcore/attention.h"
#include "splitcore/kv_cache.h"

namespace splitcore::detail {

/// How k and v, with the extra part of k, may differ from what `attention` takes.
struct CacheForms {
  /// A pool of pages may be [pages, heads, pieces, slots, piece width] in any layout, where a row
  /// is its pieces joined. A piece is 16 or 32 elements wide.
  bool pieces = false;
  /// The scales and offsets are [batch, heads, position in the sequence, width], wherever the
  /// codes lie.
  bool k_scales_by_position = false;
  bool v_scales_by_position = false;
};

struct Extras {
  CacheForms caches = {};
  /// Multiplies the bias. Minus infinity still hides its key.
  float bias_scale = 1;
  /// float32 and shaped like lse: a row's largest score, and its total of exp(score - that). An
  /// empty row has minus infinity and 0.
  std::optional<MutableTensorView> row_max = {};
  std::optional<MutableTensorView> row_sum = {};
  /// float32 [q_heads, v's width], both or neither. `out` is then int8, and takes
  /// result * scale + offset, rounded to even and saturated. NaN becomes 0.
  std::optional<TensorView> out_scale = {};
  std::optional<TensorView> out_offset = {};
  /// Each exp(score - row maximum) is multiplied by this and rounded to int8 before it weights v;
  /// the denominator is neither. It needs `row_max`, and takes a second pass over the keys.
  std::optional<float> weight_scale = {};
};

void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options,
               const Extras& extras);

/// What happens when a page table sends several new tokens to one slot.
enum class SharedSlots : bool { kRefuse, kLastWriteWins };

/// `write_kv`. flash-attn's callers pad a batch with rows that all write to one scrap page.
void write_kv(const KvCache& cache, const NewTokens& tokens, SharedSlots shared_slots,
              Executor* executor = nullptr);

}  // namespace splitcore::detail
