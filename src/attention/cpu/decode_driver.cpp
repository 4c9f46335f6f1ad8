#include "attention/cpu/decode_driver.h"

#include <algorithm>

namespace splitcore {
namespace {

// Chooses the number of keys in a strip. Short strips pay only when several rows reuse V from L1,
// or when a long stream of keys needs its prefetches close ahead. So a block with only one tile,
// and one query head for each KV head, gets the longest strips possible.
int choose_strip_keys(const RunContext& run, const RowBlock& block, int64_t block_tiles) {
  const Tiling& tiling = run.tiling;
  if (block_tiles == 1 && tiling.shape.group == 1) {
    return std::min(tiling.decode_tile_keys, tiling.most_strip_keys());
  }
  return usual_strip_keys(run, block);
}

}  // namespace

DecodeDriver::DecodeDriver(const RunContext& run, const RowBlock& block, int64_t block_tiles,
                           DriverScratch& scratch, TokenBlockProducts& token_blocks)
    : run_(run),
      block_(block),
      scratch_(scratch),
      token_blocks_(token_blocks),
      strip_keys_(choose_strip_keys(run, block, block_tiles)) {
  scratch.panels.lay_out(run, block, run.kernels.decode);
}

void DecodeDriver::set_sources(const KvRows& source) {
  using enum DecodeOperand;
  keys_ = choose_decode_reading(run_, block_, source.k, kKeys);
  scratch_.keys.set_source(source.k, keys_);
  values_ = choose_decode_reading(run_, block_, source.v, kValues);
  scratch_.values.set_source(source.v, values_);
  if (source.k_extra) {
    extra_keys_ = choose_decode_reading(run_, block_, *source.k_extra, kExtraKeys);
    scratch_.extra_keys.set_source(*source.k_extra, extra_keys_);
  }
}

// Lists the memory that the kernels prefetch while they compute `current`. It lies only a little
// ahead of the arithmetic, so that it is still in the cache when it is needed.
void DecodeDriver::list_prefetches(const KvSpan& current, const KvSpan& next) {
  const int64_t heads = current.heads.size();
  // Each panel calls score and accumulate once for each strip, or for each block of MX tokens.
  const bool by_block = keys_.driver_scales == DriverScales::kOfTokenBlocks ||
                        values_.driver_scales == DriverScales::kOfTokenBlocks;
  const auto calls_for = [&](const DecodeReading& reading) {
    const bool is_cut = reading.driver_scales == DriverScales::kOfTokenBlocks;
    return ceil_div(current.slots.count, is_cut ? std::min(strip_keys_, kMxBlock) : strip_keys_);
  };
  const int64_t calls =
      (calls_for(keys_) + calls_for(values_)) * heads * std::ssize(scratch_.panels.of_head(0));
  const PrefetchDistances& settings = run_.tiling.profile->prefetch;
  PrefetchList& list = scratch_.prefetch;
  list.fill_ahead(current, next, settings.decode_strips_ahead * strip_keys_);
  list.divide(calls, by_block ? 0 : settings.chunks_between_kernels);
}

// Returns the panel's packed queries. K's column scales are converted only if they are needed to
// pack them.
inline const float* DecodeDriver::packed_queries(Panel& panel) {
  const PackQueries pack = keys_.products[panel.size].pack_queries;
  if (keys_.driver_scales == DriverScales::kOfColumns && panel.queries.packed_by != pack) {
    return scratch_.panels.packed(run_, panel, panel.queries, pack, scratch_.keys.column_scales());
  }
  return scratch_.panels.packed(run_, panel, panel.queries, pack);
}

// Sets the scores to the panel's products with K.
inline void DecodeDriver::score(Panel& panel, Range keys) {
  const DecodeProducts& products = keys_.products[panel.size];
  if (keys_.driver_scales == DriverScales::kOfTokenBlocks) {
    token_blocks_.score(run_, products, scratch_.panels, panel, scratch_.keys, keys,
                        scratch_.prefetch, scratch_.scores);
    return;
  }
  const OperandStrip::View k = scratch_.keys.view(keys);
  products.score(packed_queries(panel), {k.rows, k.scales}, scratch_.prefetch.take(), /*add=*/false,
                 scratch_.scores);
  if (keys_.driver_scales == DriverScales::kOfKeys) {
    panel.kernels->scale_keys(k.scales, k.rows.count, scratch_.scores);
  }
}

// Adds the products of `qk_extra`, if the call has it, to the scores.
inline void DecodeDriver::add_extra_products(Panel& panel, Range keys) {
  if (!run_.call.q_extra) return;
  const DecodeProducts& extra = extra_keys_.products[panel.size];
  const OperandStrip::View extra_k = scratch_.extra_keys.view(keys);
  extra.score(scratch_.panels.packed(run_, panel, panel.extra_queries, extra.pack_queries),
              {extra_k.rows, extra_k.scales}, {}, /*add=*/true, scratch_.scores);
}

// Adds the weights times V to the panel's accumulator.
inline void DecodeDriver::add_values(Panel& panel, Range keys, bool cleans_values) {
  const DecodeProducts& products = values_.products[panel.size];
  if (values_.driver_scales == DriverScales::kOfTokenBlocks) {
    token_blocks_.accumulate(products, panel, scratch_.scores, scratch_.values, keys, cleans_values,
                             scratch_.prefetch);
    return;
  }
  const OperandStrip::View v = scratch_.values.view(keys);
  if (values_.driver_scales == DriverScales::kOfKeys) {
    panel.kernels->scale_keys(v.scales, v.rows.count, scratch_.scores);
  }
  products.accumulate(scratch_.scores, {v.rows, v.scales}, scratch_.prefetch.take(), panel.softmax,
                      panel.accumulator);
}

// Takes one panel through the current strip: scores, weights, and weights times V.
template <class Pass>
void DecodeDriver::attend_panel(Panel& panel, Pass& pass) {
  const Range keys = panel.coverage.by_any.trim(scratch_.keys.keys());
  if (keys.empty()) return;
  const Visibility visibility = scratch_.mask.classify(run_, panel, keys);
  if (visibility == Visibility::kEmpty) return;
  PrefetchList& prefetch = scratch_.prefetch;
  prefetch.prefetch_now();
  score(panel, keys);
  add_extra_products(panel, keys);
  prefetch.prefetch_now();
  scratch_.finish_scores(run_, panel, keys, visibility);
  scratch_.scores_to_weights(run_, panel, keys, /*maxima=*/nullptr, run_.rounds_weights, pass);
  prefetch.prefetch_now();
  add_values(panel, keys, Pass::kCleansValues);
  prefetch.prefetch_now();
}

template <class Pass>
void DecodeDriver::attend_strip(const KvSpan& strip, Pass& pass) {
  scratch_.locate_strip(strip);
  for (int64_t head = strip.heads.begin; head < strip.heads.end; ++head) {
    scratch_.select_head(head);
    pass.clean_values(scratch_.values);
    for (Panel& panel : scratch_.panels.of_head(head - block_.first_head)) {
      attend_panel(panel, pass);
    }
  }
}

// Turns the accumulators' sums of V's codes into sums of its values.
void DecodeDriver::apply_column_scales(bool cleans_values) {
  for (int head = 0; head < block_.heads; ++head) {
    scratch_.values.select_head(block_.first_head + head);
    const std::span<float> scales = scratch_.values.column_scales();
    if (cleans_values) clean_scales(scales);
    for (const Panel& panel : scratch_.panels.of_head(head)) {
      panel.kernels->scale_columns(scales.data(), scratch_.values.width(), panel.accumulator);
    }
  }
}

template <class Pass>
void DecodeDriver::accumulate_spans(const KeySet& keys, StopCheck& stop, Pass& pass) {
  scratch_.start_pass(Pass::kCleansValues);
  KvCursor& cursor = scratch_.cursor;
  cursor.start(run_, block_, keys,
               walking_order(run_, block_, strip_keys_, run_.tiling.decode_keys_per_lookup));
  const KvRows* source = nullptr;
  while (cursor.advance()) {
    stop.poll();
    if (stop.stopped()) return;
    if (cursor.current().source != source) {
      source = cursor.current().source;
      set_sources(*source);
    }
    list_prefetches(cursor.current(), cursor.next());
    for (KvSpan rest = cursor.current(); !rest.empty(); rest = rest.after_keys(strip_keys_)) {
      attend_strip(rest.first_keys(strip_keys_), pass);
    }
  }
  if (values_.driver_scales == DriverScales::kOfColumns) apply_column_scales(Pass::kCleansValues);
}

void DecodeDriver::accumulate(const KeySet& keys, StopCheck& stop) {
  FastPass pass;
  accumulate_spans(keys, stop, pass);
}

void DecodeDriver::accumulate(const KeySet& keys, StopCheck& stop, RepairPass& pass) {
  accumulate_spans(keys, stop, pass);
}

}  // namespace splitcore
