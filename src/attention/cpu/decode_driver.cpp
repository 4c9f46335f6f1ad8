#include "attention/cpu/decode_driver.h"

#include <array>

#include "rows/encoding.h"

namespace splitcore {
namespace {

// Chooses the number of keys in a strip. Short strips pay only when several rows reuse V from L1,
// or when a long stream of keys needs its prefetches close ahead. So a block with only one tile,
// and one query head for each KV head, gets the longest strips possible.
int choose_strip_keys(const Tiling& tiling, int64_t block_tiles) {
  if (block_tiles != 1 || tiling.shape.group != 1) return tiling.decode_strip_keys;
  return std::min(tiling.decode_tile_keys, tiling.most_strip_keys());
}

bool has_int8_keys(const AttentionCall& call) {
  return call.own.k.data.dtype == DType::kInt8 ||
         (call.shared && call.shared->k.data.dtype == DType::kInt8);
}

}  // namespace

DecodeDriver::DecodeDriver(const RunContext& run, const RowBlock& block, int64_t block_tiles,
                           DriverScratch& scratch)
    : run_(run),
      block_(block),
      scratch_(scratch),
      strip_keys_(choose_strip_keys(run.tiling, block_tiles)) {
  std::array<PackQueries, kDecodePanels> pack_int8_queries{};
  if (has_int8_keys(run.call) && run.call.q.data.width >= 2 * run.kernels.lanes) {
    std::ranges::transform(run.kernels.decode, pack_int8_queries.begin(),
                           &PanelKernels::pack_int8_queries);
  }
  scratch.panels.lay_out(run, block, {run.kernels.decode, pack_int8_queries});
}

// Heads that are neighbours in memory go through each strip together. Other heads go through all of
// the keys one after another, so that each reads one long stream.
KvCursor::Order DecodeDriver::walking_order() const {
  const AttentionCall& call = run_.call;
  const KvRows& source = run_.is_cascade() ? *call.shared : call.own;
  const bool small_pages =
      !run_.is_cascade() && call.pages && call.pages->page_slots <= strip_keys_;
  const bool neighbours =
      small_pages || (heads_adjoin(source.k.data) && heads_adjoin(source.v.data));
  if (neighbours && block_.heads > 1) return {strip_keys_, block_.heads};
  return {run_.tiling.decode_keys_per_lookup(), 1};
}

// Decides how the kernels read an operand. They can read it in place if it holds floats, or codes
// with one scale for each key. They load a row's last vector so that it ends with the row. So a row
// must be dense, and at least one vector wide for floats or two for codes. For 4-bit codes, that
// last vector must also begin at a whole byte.
Reading DecodeDriver::reading_of(const StoredRows& rows) const {
  const RowArray& data = rows.data;
  if (run_.kernels.decode[0].score[encoding_of(data.dtype)] == nullptr) return {};
  const bool scales_apart = rows.scale && rows.scale->width == 1 && !rows.offset && !rows.mx_axis;
  if (rows.scale && !scales_apart) return {};
  const bool fits = data.has_dense_rows() &&
                    data.width >= (scales_apart ? 2 : 1) * run_.kernels.lanes &&
                    (!holds_pairs(data.dtype) || data.width % 2 == 0);
  return {.in_place = fits, .scales_apart = scales_apart};
}

void DecodeDriver::set_sources(const KvRows& source, bool cleans_values) {
  scratch_.keys.set_source(source.k, reading_of(source.k));
  // A repair pass zeroes V's non-finite elements in the staged copy, so V must be staged. int8
  // codes are always finite, and can still be read in place.
  Reading values = reading_of(source.v);
  if (cleans_values && source.v.data.dtype != DType::kInt8) values.in_place = false;
  scratch_.values.set_source(source.v, values);
  if (const auto& extra = source.k_extra) {
    // Quantised extra keys are staged with their scales applied. Their products are added to scores
    // that already hold the main products, and so cannot be scaled afterwards.
    scratch_.extra_keys.set_source(*extra, extra->scale ? Reading{} : reading_of(*extra));
  }
}

// Lists the memory that the kernels prefetch while they compute `current`. It lies only a little
// ahead of the arithmetic, so that it is still in the cache when it is needed.
void DecodeDriver::list_prefetches(const KvSpan& current, const KvSpan& next) {
  const int64_t heads = current.heads.size();
  const int64_t strips = ceil_div(current.slots.count, strip_keys_);
  // Each panel makes two calls for each strip: score and accumulate.
  const int64_t calls = 2 * strips * heads * std::ssize(scratch_.panels.of_head(0));
  if (heads == 1) {
    const int ahead = run_.tiling.profile->prefetch.decode_strips_ahead * strip_keys_;
    scratch_.prefetch.fill({current.after_keys(ahead), next.first_keys(ahead)}, calls);
  } else if (heads_adjoin(current.source->k.data)) {
    // The heads are interleaved, so the next strip of all of them is one piece of memory.
    scratch_.prefetch.fill({next}, calls);
  } else {
    scratch_.prefetch.fill({current.after_heads(1), next.first_heads(1)}, calls);
  }
}

// Takes one panel through the current strip: scores, weights, and weights times V.
template <class Pass>
void DecodeDriver::attend_panel(Panel& panel, Pass& pass) {
  const Range keys = panel.coverage.by_any.trim(scratch_.keys.keys());
  if (keys.empty()) return;
  const Visibility visibility = scratch_.mask.classify(run_, panel, keys);
  if (visibility == Visibility::kEmpty) return;
  const PanelKernels& kernels = *panel.kernels;
  float* const scores = scratch_.scores;

  const OperandStrip::View k = scratch_.keys.view(keys);
  const float* const queries = k.encoding == kInt8Row ? panel.dot_queries : panel.queries;
  kernels.score[k.encoding](queries, k.rows, scratch_.prefetch.take(), /*add=*/false, scores);
  if (k.scales != nullptr) kernels.scale_keys(k.scales, k.rows.count, scores);

  scratch_.scores_to_weights(run_, panel, keys, visibility, pass);

  const OperandStrip::View v = scratch_.values.view(keys);
  if (v.scales != nullptr) kernels.scale_keys(v.scales, v.rows.count, scores);
  kernels.accumulate[v.encoding](scores, v.rows, scratch_.prefetch.take(), panel.softmax,
                                 panel.accumulator);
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

template <class Pass>
void DecodeDriver::accumulate_spans(const KeySet& keys, StopCheck& stop, Pass& pass) {
  scratch_.start_pass(Pass::kCleansValues);
  KvCursor& cursor = scratch_.cursor;
  cursor.start(run_, block_, keys, walking_order());
  const KvRows* source = nullptr;
  while (cursor.advance()) {
    stop.poll();
    if (stop.stopped()) return;
    if (cursor.current().source != source) {
      source = cursor.current().source;
      set_sources(*source, Pass::kCleansValues);
    }
    list_prefetches(cursor.current(), cursor.next());
    for (KvSpan rest = cursor.current(); !rest.empty(); rest = rest.after_keys(strip_keys_)) {
      attend_strip(rest.first_keys(strip_keys_), pass);
    }
  }
}

void DecodeDriver::accumulate(const KeySet& keys, StopCheck& stop) {
  FastPass pass;
  accumulate_spans(keys, stop, pass);
}

void DecodeDriver::accumulate(const KeySet& keys, StopCheck& stop, RepairPass& pass) {
  accumulate_spans(keys, stop, pass);
}

}  // namespace splitcore
