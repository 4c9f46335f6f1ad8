#include "attention/backward/row_terms.h"

#include <algorithm>
#include <cmath>

namespace splitcore {
namespace {

// A large lse has too few bits to recompute the weights from. If a bias of -1e9 lies on all of a
// row's n keys, for example, the lse is -1e9 too, and would give each a weight of 1 and not 1 / n.
// Below this size, the lse's rounding changes a weight by at most 4 parts in a million.
bool is_coarse(float lse) { return std::abs(lse) >= 128 && std::isfinite(lse); }

// The sink is a score with no value, so its gradient is that of any score whose v is 0.
double sink_gradient(float sink, const RowTerms& terms) {
  const double weight =
      (sink == terms.top ? 1 : std::exp(double{sink} - terms.top)) * terms.normaliser;
  if (weight == 0) return 0;
  // A row that sees no key has all its weight on the sink, and its d_out may be NaN.
  return weight * (terms.d_lse - (weight < 1 ? terms.mean_gradient : 0));
}

}  // namespace

RowPreparer::RowPreparer(Arena& arena, const BackwardContext& context)
    : context_(context),
      tiles_(arena, context),
      out_(arena.take<float>(kMaxWidth)),
      d_out_(arena.take<float>(kMaxWidth)) {}

RowTerms RowPreparer::terms_from_result(QueryRow row) const {
  const BackwardCall& call = context_.call;
  const RowIndex at = context_.forward.index_of(row);
  const auto read = [at](const RowArray& array) {
    return *reinterpret_cast<const float*>(array.row(at));
  };
  context_.read_row(call.out, at, out_);
  context_.read_row(call.d_out(), at, d_out_);
  const float lse = read(call.lse);
  return {.top = lse == kMinusInfinity ? -lse : lse,
          .normaliser = 1,
          .mean_gradient = context_.forward.kernels.backward->dot(out_, d_out_,
                                                                  static_cast<int>(call.out.width)),
          .d_lse = call.d_lse ? read(*call.d_lse) : 0};
}

void RowPreparer::zero_if_unseeing(QueryRow row) const {
  if (context_.band_of(row.sequence).coverage({row.query, row.query + 1}).by_any.size() > 0) return;
  for (const OperandPair& pair : context_.call.pairs) {
    if (pair.d_rows) context_.write_zeros(*pair.d_rows, context_.forward.index_of(row));
  }
}

// Replaces each coarse lse by the row's greatest score and its sum of weights, which it finds by
// running the softmax again. A row is left alone if they do not round to its lse. The call then has
// only some of the row's keys, as in ring attention.
void RowPreparer::recompute_softmax(const HeadRows& rows, float sink, StopCheck& stop) {
  tiles_.load_rows(rows);
  for (Panel& panel : tiles_.panels()) {
    panel.softmax = {};
    std::ranges::fill(panel.softmax.max, kMinusInfinity);
  }
  const Band& band = context_.band_of(rows.sequence);
  const KeySet visible = band.coverage(rows.rows).by_any;
  const auto kv_head = static_cast<int32_t>(rows.first_head / context_.forward.call.group);
  const int64_t most_keys = context_.tiling.ranges.most_keys;
  for (int64_t index = 0; index < visible.tile_count(most_keys) && !stop.stopped(); ++index) {
    tiles_.load_keys({rows.sequence, kv_head, visible.tile(index, most_keys)});
    tiles_.for_each_strip(stop, [&](const StripKeys& strip) {
      for (Panel& panel : tiles_.panels()) {
        if (const auto keys = tiles_.score(panel, strip.strip)) {
          panel.kernels->softmax(tiles_.weights(), keys->count(), panel.softmax);
        }
      }
    });
  }
  for (const Panel& panel : tiles_.panels()) {
    for (int index = 0; index < panel.used_rows; ++index) {
      SoftmaxState state{panel.softmax.max[index], panel.softmax.sum[index]};
      state.merge(SoftmaxState::from_lse(sink));
      RowTerms& terms = context_.terms_of(panel.rows[index]);
      if (is_coarse(terms.top) &&
          std::abs(state.lse() - terms.top) <= std::abs(terms.top) * 0x1p-20F) {
        terms.top = state.max;
        terms.normaliser = state.normaliser();
      }
    }
  }
}

double RowPreparer::prepare(const HeadRows& rows, StopCheck& stop) {
  bool has_coarse_lse = false;
  for (int64_t index = 0; index < rows.rows.size(); ++index) {
    const QueryRow row = rows.row(index);
    const RowTerms& terms = context_.terms_of(row) = terms_from_result(row);
    has_coarse_lse |= is_coarse(terms.top);
    zero_if_unseeing(row);
  }
  const auto& sinks = context_.forward.call.sinks;
  const float sink = sinks ? read_scalar(context_.forward.row_kernels, sinks->dtype,
                                         sinks->row(0, rows.first_head, 0))
                           : kMinusInfinity;
  if (has_coarse_lse) recompute_softmax(rows, sink, stop);

  double d_sink = 0;
  for (int64_t index = 0; sinks && index < rows.rows.size(); ++index) {
    d_sink += sink_gradient(sink, context_.terms_of(rows.row(index)));
  }
  return d_sink;
}

}  // namespace splitcore
