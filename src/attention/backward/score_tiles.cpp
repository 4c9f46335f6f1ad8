#include "attention/backward/score_tiles.h"

#include <algorithm>
#include <cmath>

#include "attention/cpu/panel_terms.h"

namespace splitcore {

ScoreTiles::ScoreTiles(Arena& arena, const BackwardContext& context, Sums sums)
    : context_(context), mask_(arena, context.forward.tiling), upcoming_(arena) {
  const Tiling& forward = context.forward.tiling;
  const int strip_keys = context.tiling.ranges.strip_keys;
  const int widest = std::max(forward.shape.qk_width, forward.shape.v_width);
  auto* const staged =
      arena.take<float>(std::max(strip_keys, kMaxPanelRows) * Tiling::pitch(widest));
  for (size_t index = 0; index < context.call.pairs.size(); ++index) {
    OperandPair operands = context.call.pairs[index];
    if (sums == Sums::kNone) operands.d_rows = operands.d_keys = std::nullopt;
    pairs_[index].emplace(arena, context, operands, staged);
  }
  const int most_panels = context.tiling.block_rows / forward.panel_rows;
  panel_storage_ = arena.take<Panel>(most_panels);
  terms_ = arena.take<PanelRowTerms>(most_panels);
  for (float** tile : {&weights_, &gradients_, &capped_}) {
    *tile = arena.take<float>((strip_keys + kScoreSlackKeys) * forward.panel_rows);
  }
}

void ScoreTiles::load_keys(const KeyRange& range, const RowRectangle& rows) {
  keys_ = range.keys;
  const KeptKeys kept = context_.forward.kept_for(rows);
  for (auto& pair : pairs_) {
    if (pair) pair->load_keys(range, kept);
  }
}

void ScoreTiles::load_rows(const HeadRows& rows) {
  const Band& band = context_.band_of(rows.sequence);
  const auto count = static_cast<int>(rows.rows.size());
  visible_ = context_.keys_seen_by(rows.rectangle());
  Panel* panel = panel_storage_;
  int row = 0;
  for (; row < count; row += panel++->kernels->rows) {
    panel->take_rows(context_.forward.kernels.prefill, count - row,
                     [&](int index) { return rows.row(row + index); });
    panel->first_block_row = row;
    panel->coverage =
        band.coverage({panel->rows[0].query, panel->rows[panel->used_rows - 1].query + 1});
    panel->kept =
        context_.blocks != nullptr ? context_.forward.kept_for(panel->rectangle()) : KeptKeys{};
    pairs_[kScorePair]->load_rows(*panel);
    if (pairs_[kExtraPair]) pairs_[kExtraPair]->load_rows(*panel);
    load_terms(*panel, pairs_[kValuePair]->load_rows(*panel));
  }
  panels_ = {panel_storage_, panel};
  for (auto& pair : pairs_) {
    if (pair) pair->end_rows(row);
  }
}

// `not_finite` marks the rows whose d_out has been cleaned. Their weights become NaN, so that the
// gradients of the values that they see do not come out finite.
void ScoreTiles::load_terms(const Panel& panel, const PackedPair::PanelRows& not_finite) {
  const auto& dropout = context_.forward.call.dropout;
  PanelRowTerms& terms = terms_[&panel - panel_storage_];
  for (int lane = 0; lane < panel.kernels->rows; ++lane) {
    const RowTerms& row = context_.terms_of(panel.rows[lane]);
    terms.top[lane] = row.top;
    // The rows that only fill the panel get weights of 0.
    terms.normaliser[lane] = lane < panel.used_rows ? row.normaliser : 0;
    terms.mean_gradient[lane] = row.mean_gradient;
    terms.d_lse[lane] = row.d_lse;
    terms.kept_factor[lane] = not_finite[lane] ? NAN : dropout ? dropout->factor : 1;
  }
}

Range ScoreTiles::keys_of(int strip) const {
  const int64_t size = context_.tiling.ranges.strip_keys;
  return intersect(keys_, {keys_.begin + strip * size, keys_.begin + (strip + 1) * size});
}

std::optional<StripKeys> ScoreTiles::visible_keys(int strip, const SeenByRows& visible) const {
  const Range all = keys_of(strip);
  const Range keys = visible.trim(all);
  if (keys.empty()) return std::nullopt;
  const int multiple = context_.products.key_multiple;
  const int first = static_cast<int>(keys.begin - all.begin) / multiple * multiple;
  return StripKeys{strip, first, {all.begin + first, keys.end}};
}

std::optional<StripKeys> ScoreTiles::score(const Panel& panel, int strip) {
  const RunContext& run = context_.forward;
  const std::optional<StripKeys> keys = visible_keys(strip, {panel.coverage.by_any, panel.kept});
  if (!keys) return std::nullopt;
  const Visibility visibility = mask_.classify(run, panel, keys->keys);
  if (visibility == Visibility::kEmpty) return std::nullopt;

  const int count = keys->count() * panel.kernels->rows;
  pair(kScorePair).multiply(panel, *keys, upcoming_.take(), weights_);
  if (const auto& extra = pairs_[kExtraPair]) {
    extra->multiply(panel, *keys, {}, gradients_);
    run.kernels.vectors.blend(weights_, 1, gradients_, 1, count);
  }
  if (const auto& cap = run.call.softcap) {
    run.kernels.vectors.soft_cap(*cap, count, weights_);
    std::copy_n(weights_, count, capped_);
  }
  if (run.call.alibi_slopes) subtract_alibi(run, panel, keys->keys, weights_);
  if (visibility == Visibility::kPartial) mask_.apply(run, panel, keys->keys, weights_);
  return keys;
}

void ScoreTiles::advance_softmax(Panel& panel, const StripKeys& keys, float* sums) {
  const RunContext& run = context_.forward;
  panel.kernels->softmax(weights_, keys.count(), /*maxima=*/nullptr, panel.softmax);
  if (run.call.dropout) drop_panel_weights(run, panel, keys.keys, weights_);
  pair(kValuePair).multiply(panel, keys, upcoming_.take(), gradients_);
  run.kernels.backward->add_weighted_products(weights_, gradients_, panel.kernels->rows,
                                              keys.count(), panel.softmax, sums);
}

void ScoreTiles::differentiate_softmax(const Panel& panel, const StripKeys& keys) {
  const RunContext& run = context_.forward;
  pair(kValuePair).multiply(panel, keys, upcoming_.take(), gradients_);
  const auto differentiate = [&](const PanelDropout* dropout) {
    run.kernels.backward->differentiate_softmax[panel.size](
        terms_[&panel - panel_storage_], dropout, keys.count(), weights_, gradients_);
  };
  if (!run.call.dropout) return differentiate(nullptr);
  const PanelDropout dropout =
      panel_dropout(*run.call.dropout, panel, run.kernels.lanes, keys.keys.begin);
  differentiate(&dropout);
}

void ScoreTiles::differentiate_soft_cap(const Panel& panel, const StripKeys& keys) {
  const RunContext& run = context_.forward;
  if (const auto& cap = run.call.softcap) {
    run.kernels.backward->differentiate_soft_cap(*cap, capped_, keys.count() * panel.kernels->rows,
                                                 gradients_);
  }
}

}  // namespace splitcore
