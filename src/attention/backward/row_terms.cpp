#include "attention/backward/row_terms.h"

#include <algorithm>
#include <cmath>

#include "attention/kernels/prefetch_chunk.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

// A large lse has too few bits to recompute the weights from. If a bias of -1e9 lies on all of a
// row's n keys, for example, the lse is -1e9 too, and would give each a weight of 1 and not 1 / n.
// Below these sizes, the lse's rounding changes a weight by at most 2^-20 and 2^-15 of itself.
bool is_coarse(float lse, DType out_dtype) {
  return std::abs(lse) >= (out_dtype == DType::kFloat32 ? 32 : 1024) && std::isfinite(lse);
}

// True if the rounding of `out` would show in the gradients. It gives all of a row's score
// gradients a common error, which matters in three cases:
//
// - `out` has only 16 bits. q's gradient gets the error times the mean key, which is large in real
//   models.
// - The sequence has so few queries or keys that plain autograd makes hardly any error.
// - The bias's gradient sums whole rows. Their true terms cancel, but the error does not.
bool is_out_too_coarse(const BackwardCall& call, const Band& band) {
  constexpr int64_t kFewElements = 256;
  const int64_t tokens = std::min(band.queries(), band.keys().size());
  return (call.out.dtype != DType::kFloat32 && !call.out_residue) ||
         tokens * call.forward.qk_width() <= kFewElements ||
         (call.d_bias && call.d_bias->width == 1);
}

}  // namespace

RowPreparer::RowPreparer(Arena& arena, const BackwardContext& context)
    : context_(context),
      tiles_(arena, context, ScoreTiles::Sums::kNone),
      out_(arena.take<float>(kMaxWidth)),
      d_out_(arena.take<float>(kMaxWidth)),
      sums_(arena.take<float>(context.tiling.block_rows)) {}

RowTerms RowPreparer::terms_from_result(QueryRow row) const {
  const BackwardCall& call = context_.call;
  const RowIndex at = context_.forward.index_of(row);
  const auto read = [at](const RowArray& array) {
    return *reinterpret_cast<const float*>(array.row(at));
  };
  context_.forward.read_row(call.out, at, out_);
  if (call.out_residue) {
    context_.forward.read_row(*call.out_residue, at, d_out_);
    context_.forward.kernels.vectors.blend(out_, 1, d_out_, 1, static_cast<int>(call.out.width));
  }
  context_.forward.read_row(call.d_out(), at, d_out_);
  const float lse = read(call.lse);
  return {.top = lse == kMinusInfinity ? -lse : lse,
          .normaliser = 1,
          .mean_gradient = context_.forward.kernels.backward->dot(out_, d_out_,
                                                                  static_cast<int>(call.out.width)),
          .d_lse = call.d_lse ? read(*call.d_lse) : 0};
}

void RowPreparer::prefetch_result(QueryRow row) const {
  const RowIndex at = context_.forward.index_of(row);
  for (const RowArray* array : {&context_.call.out, &context_.call.d_out()}) {
    prefetch_chunk(reinterpret_cast<int64_t>(array->row(at)), /*into_l1=*/true);
  }
}

void RowPreparer::zero_if_no_visible_keys(QueryRow row) const {
  if (context_.keys_seen_by(RowRectangle::of(row)).has_any({0, kMaxTokens})) return;
  for (const OperandPair& pair : context_.call.pairs) {
    if (pair.d_rows) context_.write_zeros(*pair.d_rows, context_.forward.index_of(row));
  }
}

// Sets a row's terms from its recomputed softmax. `sum` is its sum of weight times d_out . v. The
// row is left alone if the saved lse differs by more than 8 to 16 units in its last place, because
// that lse then covers other keys than this call's.
void RowPreparer::replace_terms(QueryRow row, SoftmaxState state, float sum) const {
  const RunContext& run = context_.forward;
  sum *= state.merge(SoftmaxState::from_lse(run.sink_of(row.head))).own;
  RowTerms& terms = context_.terms_of(row);
  const float tolerance = std::max(std::abs(state.max), 32.0F) * 0x1p-20F;
  if (state.empty() || !(std::abs(state.lse() - terms.top) <= tolerance)) return;
  terms.top = state.max;
  terms.normaliser = state.normaliser();
  if (!std::isfinite(terms.mean_gradient)) return;
  terms.mean_gradient = sum * terms.normaliser * (run.call.dropout ? run.call.dropout->factor : 1);
}

void RowPreparer::recompute_terms(const HeadRows& rows, StopCheck& stop) {
  tiles_.load_rows(rows);
  std::fill_n(sums_, context_.tiling.block_rows, 0.0F);
  for (Panel& panel : tiles_.panels()) {
    panel.softmax = {};
    std::ranges::fill(panel.softmax.max, kMinusInfinity);
  }
  const SeenByRows seen = context_.keys_seen_by(rows.rectangle());
  const auto kv_head = static_cast<int32_t>(rows.first_head / context_.forward.call.group);
  const auto strip_from = [&](int64_t key) {
    return seen.kept.run_from(seen.in_band, key, context_.tiling.ranges.strip_keys, /*seam=*/0);
  };
  for (Range next = strip_from(0); !next.empty() && !stop.stopped(); next = strip_from(next.end)) {
    tiles_.load_keys({rows.sequence, kv_head, next}, rows.rectangle());
    tiles_.for_each_strip(stop, [&](const StripKeys& strip) {
      for (Panel& panel : tiles_.panels()) {
        if (const auto keys = tiles_.score(panel, strip.strip)) {
          tiles_.advance_softmax(panel, *keys, sums_ + panel.first_block_row);
        }
      }
    });
  }
  for (const Panel& panel : tiles_.panels()) {
    for (int index = 0; index < panel.used_rows; ++index) {
      replace_terms(panel.rows[index], {panel.softmax.max[index], panel.softmax.sum[index]},
                    sums_[panel.first_block_row + index]);
    }
  }
}

void RowPreparer::prepare(const HeadRows& rows, StopCheck& stop) {
  constexpr int kRowsAhead = 4;
  bool recomputes = is_out_too_coarse(context_.call, context_.band_of(rows.sequence));
  for (int64_t index = 0; index < rows.rows.size(); ++index) {
    if (index + kRowsAhead < rows.rows.size()) prefetch_result(rows.row(index + kRowsAhead));
    const QueryRow row = rows.row(index);
    const RowTerms& terms = context_.terms_of(row) = terms_from_result(row);
    recomputes |= is_coarse(terms.top, context_.call.out.dtype);
    zero_if_no_visible_keys(row);
  }
  if (recomputes && context_.call.has_all_keys) recompute_terms(rows, stop);
}

// A sink is a score with no value, so its gradient is that of any score whose v is 0.
double sink_gradient(const BackwardContext& context, int32_t head) {
  const double sink = context.forward.sink_of(head);
  double sum = 0;
  for (int32_t sequence = 0; sequence < context.forward.call.batch; ++sequence) {
    for (int32_t query = 0; query < context.band_of(sequence).queries(); ++query) {
      const RowTerms& terms = context.terms_of({sequence, head, query});
      const double weight = (sink == terms.top ? 1 : std::exp(sink - terms.top)) * terms.normaliser;
      // A row that sees no key has all of its weight on the sink, and its d_out may be NaN.
      if (weight != 0) sum += weight * (terms.d_lse - (weight < 1 ? terms.mean_gradient : 0));
    }
  }
  return sum;
}

}  // namespace splitcore
