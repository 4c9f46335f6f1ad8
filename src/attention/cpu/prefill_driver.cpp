#include "attention/cpu/prefill_driver.h"

#include <algorithm>

#include "attention/cpu/unseen_keys.h"

namespace splitcore {
namespace {

// True if each key serves enough rows to repay rounding it to integers. With a block mask, a key
// may serve only one row of blocks, in a run of only one block.
bool repays_int8(const RunContext& run, const RowBlock& block) {
  // With a tenth of the blocks kept, Zen 3 breaks even with blocks of 64, and loses with less.
  constexpr int64_t kLeastBlockKeys = 64;
  const int least_rows = run.tiling.profile->blocks.least_int8_panels * run.tiling.panel_rows;
  if (block.rows < least_rows) return false;
  if (!run.blocks.exists()) return true;
  const int64_t least_queries = ceil_div(least_rows, run.call.group / block.row_step);
  // An axis with one block counts as a block of any size. Capping that keeps a short sequence's
  // choice the same in any batch.
  const int64_t block_keys =
      std::min(run.blocks.size.keys, run.sequences[block.sequence].band.keys().size());
  return run.blocks.size.queries >= least_queries && block_keys >= kLeastBlockKeys;
}

// Returns the block's dot-product kernels, or null if its products are to be taken in float32.
const DotKernels* choose_dot_kernels(const RunContext& run, const RowBlock& block) {
  if (run.call.compute == Compute::kInt8 && run.kernels.int8 != nullptr &&
      repays_int8(run, block)) {
    return run.kernels.int8;
  }
  return run.rounds_weights ? run.kernels.bfloat16 : nullptr;
}

// True if one head's rows follow each other with no gaps. Rows that lie further apart evict each
// other from the cache, so they are copied if several panels will read them.
bool is_contiguous(const RowArray& data) {
  return data.has_dense_rows() && data.token_stride_bytes == data.row_bytes();
}

bool is_contiguous_float32(const RowArray& data) {
  return data.dtype == DType::kFloat32 && is_contiguous(data);
}

}  // namespace

PrefillDriver::PrefillDriver(const RunContext& run, const RowBlock& block, DriverScratch& scratch,
                             DotStrip& dot_strip, ItemPrefetch& item_prefetch)
    : run_(run),
      block_(block),
      scratch_(scratch),
      dot_strip_(dot_strip),
      item_prefetch_(item_prefetch),
      dot_kernels_(choose_dot_kernels(run, block)),
      rounds_weights_(run.rounds_weights && !takes_int8()) {
  scratch.panels.lay_out(run, block, run.kernels.prefill);
}

bool PrefillDriver::takes_int8() const {
  return dot_kernels_ != nullptr && dot_kernels_ == run_.kernels.int8;
}

// True if one of `packers` can take these rows where they are stored. Keys that no row sees are
// blanked in a staged copy.
bool PrefillDriver::packs_as_stored(const RowArray& data,
                                    std::span<const PackStrip> packers) const {
  return packers[encoding_of(data.dtype)] != nullptr && data.has_dense_rows() &&
         data.width >= 2 * run_.kernels.lanes &&
         data.width % dot_kernels_->stored_width_multiple == 0 &&
         !(takes_int8() && may_have_unseen_keys(run_));
}

bool PrefillDriver::reads_stored_keys(const RowArray& keys) const {
  return dot_kernels_ != nullptr ? packs_as_stored(keys, dot_kernels_->pack_keys)
                                 : is_contiguous_float32(keys);
}

// The float32 kernels need V's rows evenly spaced, and in whole vectors.
bool PrefillDriver::reads_stored_values(const KvSpan& strip) const {
  const RowArray& values = strip.source->v.data;
  if (dot_kernels_ != nullptr) return packs_as_stored(values, dot_kernels_->pack_values);
  return run_.tiling.profile->blocks.prefills_from_stored_values && is_contiguous_float32(values) &&
         values.width % run_.kernels.lanes == 0 && strip.slots.is_one_run();
}

// A repair pass changes V's rows, and so always stages them.
void PrefillDriver::set_sources(const KvSpan& strip, bool cleans_values) {
  const KvRows& source = *strip.source;
  scratch_.keys.set_source(source.k, {.as_stored = reads_stored_keys(source.k.data)});
  scratch_.values.set_source(source.v, {.as_stored = !cleans_values && reads_stored_values(strip)});
  copies_keys_ = !is_contiguous(source.k.data) && scratch_.panels.of_head(0).size() > 2;
  if (source.k_extra) {
    scratch_.extra_keys.set_source(*source.k_extra,
                                   {.as_stored = is_contiguous_float32(source.k_extra->data)});
  }
}

// Adds the products of `qk_extra`, if the call has it, to the scores.
void PrefillDriver::add_extra_products(Panel& panel, Range keys) {
  if (!run_.call.q_extra) return;
  const PrefillProducts& products = run_.kernels.float_prefill[panel.size];
  products.score(scratch_.panels.packed(run_, panel, panel.extra_queries, products.pack_queries),
                 scratch_.extra_keys.view(keys).rows, {}, /*add=*/true, scratch_.scores,
                 /*maxima=*/nullptr);
}

// Returns where the score kernel should leave each row's greatest score for the softmax. The result
// is null if the kernel cannot know them, mostly because a later stage changes the scores.
float* PrefillDriver::room_for_maxima(Range keys, Visibility visibility) {
  const AttentionCall& call = run_.call;
  const bool scores_change =
      visibility != Visibility::kFull || call.q_extra || call.softcap || call.alibi_slopes;
  return scores_change || keys.size() % kMaxLanes != 0 ? nullptr : maxima_;
}

template <class Pass>
void PrefillDriver::attend_panel_in_floats(Panel& panel, Range keys, Pass& pass) {
  const Visibility visibility = scratch_.mask.classify(run_, panel, keys);
  if (visibility == Visibility::kEmpty) return;
  const PrefillProducts& products = run_.kernels.float_prefill[panel.size];
  float* const maxima = room_for_maxima(keys, visibility);
  products.score(scratch_.panels.packed(run_, panel, panel.queries, products.pack_queries),
                 scratch_.keys.view(keys).rows, scratch_.prefetch.take(), /*add=*/false,
                 scratch_.scores, maxima);
  add_extra_products(panel, keys);
  scratch_.finish_scores(run_, panel, keys, visibility);
  scratch_.scores_to_weights(run_, panel, keys, maxima, rounds_weights_, pass);
  products.accumulate(scratch_.scores, scratch_.values.view(keys).rows, scratch_.prefetch.take(),
                      panel.softmax, panel.accumulator);
}

template <class Pass>
void PrefillDriver::attend_panel_in_dots(Panel& panel, Range keys, Pass& pass) {
  const Visibility visibility = scratch_.mask.classify(run_, panel, keys);
  if (visibility == Visibility::kEmpty) return;
  dot_strip_.pack(scratch_.keys, scratch_.values, copies_keys_);
  const DotKernels::Panel& kernels = dot_kernels_->prefill[panel.size];
  const auto first = static_cast<int>(keys.begin - scratch_.keys.keys().begin);
  const auto count = static_cast<int>(keys.size());
  BlockPanels& panels = scratch_.panels;
  const PackQueries pack_exact = run_.kernels.float_prefill[panel.size].pack_queries;
  const float* const exact =
      takes_int8() ? panels.packed(run_, panel, panel.queries, pack_exact) : nullptr;
  float* const maxima = room_for_maxima(keys, visibility);
  kernels.score(panels.packed(run_, panel, panel.dot_queries, kernels.pack_queries), exact,
                dot_strip_.keys(), first, count, scratch_.prefetch.take(), scratch_.scores, maxima);
  add_extra_products(panel, keys);
  scratch_.finish_scores(run_, panel, keys, visibility);
  if (!Pass::kCleansValues && !run_.call.dropout && !run_.hooks_adjust_weights) {
    kernels.weigh_and_accumulate(scratch_.scores, maxima, dot_strip_.values(), first, count,
                                 scratch_.prefetch.take(), panel.softmax, panel.accumulator);
    return;
  }
  scratch_.scores_to_weights(run_, panel, keys, maxima, rounds_weights_, pass);
  kernels.accumulate(scratch_.scores, dot_strip_.values(), first, count, scratch_.prefetch.take(),
                     panel.softmax, panel.accumulator);
}

// Takes one KV head's panels through the current strip.
template <class Pass>
void PrefillDriver::attend_head(Range strip_keys, std::span<Panel> panels, Pass& pass) {
  StripProducts products = dot_kernels_ != nullptr ? StripProducts::kDots : StripProducts::kFloats;
  if (takes_int8() && may_have_unseen_keys(run_)) {
    products = blank_unseen_keys(run_, scratch_);
  }
  if (products == StripProducts::kNone) return;
  if (products == StripProducts::kDots) dot_strip_.start(*dot_kernels_, strip_keys);
  pass.clean_values(scratch_.values);

  for (Panel& panel : panels) {
    // Without a block mask, there is one run.
    const Range visible = panel.coverage.by_any.trim(strip_keys);
    for (Range keys = panel.kept.first_run(visible); !keys.empty();
         keys = panel.kept.first_run({keys.end, visible.end})) {
      if (products == StripProducts::kDots) {
        keys = dot_strip_.align(keys);
        attend_panel_in_dots(panel, keys, pass);
      } else {
        attend_panel_in_floats(panel, keys, pass);
      }
    }
  }
}

template <class Pass>
void PrefillDriver::attend_strip(const KvSpan& strip, Pass& pass) {
  set_sources(strip, Pass::kCleansValues);
  scratch_.locate_strip(strip);
  for (int64_t head = strip.heads.begin; head < strip.heads.end; ++head) {
    scratch_.select_head(head);
    attend_head(strip.keys(), scratch_.panels.of_head(head - block_.first_head), pass);
  }
}

// Lists the memory that the kernels prefetch while they compute the strip `current`.
void PrefillDriver::list_prefetches(const KvSpan& current, const KvSpan& next) {
  PrefetchList& list = scratch_.prefetch;
  list.fill_ahead(current, next.empty() ? item_prefetch_.next_strip() : next,
                  run_.tiling.prefill_tile_keys);
  item_prefetch_.add_rows(run_, current.keys().end, list);
  const int64_t busy_panels =
      std::ranges::count_if(scratch_.panels.of_head(0), [&](const Panel& panel) {
        return !panel.kept.first_run(panel.coverage.by_any.trim(current.keys())).empty();
      });
  // Each panel makes two calls: score and accumulate.
  list.divide(2 * current.heads.size() * std::max<int64_t>(busy_panels, 1));
}

// Each span of the cursor is one strip, and the kernels prefetch the next one.
template <class Pass>
void PrefillDriver::accumulate_strips(const KeySet& keys, StopCheck& stop, Pass& pass) {
  // With a block mask, a panel may come back to a strip of K for its next run.
  scratch_.start_pass(Pass::kCleansValues || run_.blocks.exists());
  KvCursor& cursor = scratch_.cursor;
  cursor.start(run_, block_, keys, order_of_prefill(run_, block_));
  if (dot_kernels_ != nullptr) dot_kernels_->enter();
  while (cursor.advance()) {
    // Call `enter` again after a poll, because the poll may run user code that undoes its set-up.
    if (stop.poll() && dot_kernels_ != nullptr) dot_kernels_->enter();
    if (stop.stopped()) break;
    list_prefetches(cursor.current(), cursor.next());
    attend_strip(cursor.current(), pass);
  }
  if (dot_kernels_ != nullptr) dot_kernels_->leave();
}

void PrefillDriver::accumulate(const KeySet& keys, StopCheck& stop) {
  FastPass pass;
  accumulate_strips(keys, stop, pass);
}

void PrefillDriver::accumulate(const KeySet& keys, StopCheck& stop, RepairPass& pass) {
  accumulate_strips(keys, stop, pass);
}

}  // namespace splitcore
