#include "attention/cpu/prefill_driver.h"

#include <array>

#include "attention/cpu/unseen_keys.h"

namespace splitcore {
namespace {

bool is_bfloat16_throughout(const AttentionCall& call) {
  const auto is_bfloat16 = [](const KvRows& rows) {
    return rows.k.data.dtype == DType::kBFloat16 && rows.v.data.dtype == DType::kBFloat16;
  };
  return call.out.dtype == DType::kBFloat16 && call.q.data.dtype == DType::kBFloat16 &&
         is_bfloat16(call.own) && (!call.shared || is_bfloat16(*call.shared));
}

// Returns the block's dot-product kernels, or null if its products are to be taken in float32.
const DotKernels* choose_dot_kernels(const RunContext& run, const RowBlock& block) {
  const Tiling& tiling = run.tiling;
  if (block.rows < tiling.profile->blocks.least_dot_panels * tiling.panel_rows) return nullptr;
  if (run.call.compute == Compute::kInt8 && run.kernels.int8 != nullptr) return run.kernels.int8;
  // The bfloat16 kernels need a bfloat16 output as well as bfloat16 inputs. They round the weights
  // to bfloat16, and that error would show in a float32 output.
  return is_bfloat16_throughout(run.call) ? run.kernels.bfloat16 : nullptr;
}

// Keys are read in place only if they are float32 rows with no gaps between them. Every panel reads
// them again, and rows that lie further apart would evict each other from the cache.
Reading reading_of_keys(const StoredRows& keys) {
  const RowArray& data = keys.data;
  return {.in_place = data.dtype == DType::kFloat32 && data.has_dense_rows() &&
                      data.token_stride_bytes == data.row_bytes()};
}

}  // namespace

PrefillDriver::PrefillDriver(const RunContext& run, const RowBlock& block, DriverScratch& scratch,
                             DotStrip& dot_strip)
    : run_(run),
      block_(block),
      scratch_(scratch),
      dot_strip_(dot_strip),
      dot_kernels_(choose_dot_kernels(run, block)) {
  std::array<PackQueries, kPrefillPanels> pack_dot_queries{};
  if (dot_kernels_ != nullptr) {
    std::ranges::transform(dot_kernels_->prefill, pack_dot_queries.begin(),
                           &DotKernels::Panel::pack_queries);
  }
  scratch.panels.lay_out(run, block, {run.kernels.prefill, pack_dot_queries});
}

// V is always staged, because the kernels need its rows padded to whole vectors.
void PrefillDriver::set_sources(const KvRows& source) {
  scratch_.keys.set_source(source.k, reading_of_keys(source.k));
  scratch_.values.set_source(source.v, {});
  if (source.k_extra) {
    scratch_.extra_keys.set_source(*source.k_extra, reading_of_keys(*source.k_extra));
  }
}

template <class Pass>
void PrefillDriver::attend_panel_in_floats(Panel& panel, Range keys, Pass& pass) {
  const Visibility visibility = scratch_.mask.classify(run_, panel, keys);
  if (visibility == Visibility::kEmpty) return;
  const PanelKernels& kernels = *panel.kernels;
  kernels.score[kFloat32Row](panel.queries, scratch_.keys.view(keys).rows, scratch_.prefetch.take(),
                             /*add=*/false, scratch_.scores);
  scratch_.scores_to_weights(run_, panel, keys, visibility, pass);
  kernels.accumulate[kFloat32Row](scratch_.scores, scratch_.values.view(keys).rows,
                                  scratch_.prefetch.take(), panel.softmax, panel.accumulator);
}

template <class Pass>
void PrefillDriver::attend_panel_in_dots(Panel& panel, Range keys, Pass& pass) {
  keys = dot_strip_.align(keys);
  const Visibility visibility = scratch_.mask.classify(run_, panel, keys);
  if (visibility == Visibility::kEmpty) return;
  dot_strip_.pack(scratch_.keys, scratch_.values);
  const DotKernels::Panel& kernels = dot_kernels_->prefill[panel.kernels - run_.kernels.prefill];
  const auto first = static_cast<int>(keys.begin - scratch_.keys.keys().begin);
  const auto count = static_cast<int>(keys.size());
  kernels.score(panel.dot_queries, panel.queries, dot_strip_.keys(), first, count,
                scratch_.prefetch.take(), scratch_.scores);
  scratch_.scores_to_weights(run_, panel, keys, visibility, pass);
  kernels.accumulate(scratch_.scores, dot_strip_.values(), first, count, scratch_.prefetch.take(),
                     panel.softmax, panel.accumulator);
}

template <class Pass>
void PrefillDriver::attend_strip(const KvSpan& strip, Pass& pass) {
  set_sources(*strip.source);
  scratch_.locate_strip(strip);
  scratch_.select_head(block_.first_head);

  StripProducts products = dot_kernels_ != nullptr ? StripProducts::kDots : StripProducts::kFloats;
  if (dot_kernels_ != nullptr && dot_kernels_ == run_.kernels.int8 && may_have_unseen_keys(run_)) {
    products = blank_unseen_keys(run_, scratch_);
  }
  if (products == StripProducts::kNone) return;
  if (products == StripProducts::kDots) dot_strip_.start(*dot_kernels_, strip.keys());
  pass.clean_values(scratch_.values);

  for (Panel& panel : scratch_.panels.all()) {
    const Range keys = panel.coverage.by_any.trim(strip.keys());
    if (keys.empty()) continue;
    if (products == StripProducts::kDots) {
      attend_panel_in_dots(panel, keys, pass);
    } else {
      attend_panel_in_floats(panel, keys, pass);
    }
  }
}

// Each span of the cursor is one strip, and the kernels prefetch the next one.
template <class Pass>
void PrefillDriver::accumulate_strips(const KeySet& keys, StopCheck& stop, Pass& pass) {
  scratch_.start_pass(Pass::kCleansValues);
  KvCursor& cursor = scratch_.cursor;
  cursor.start(run_, block_, keys, {run_.tiling.prefill_tile_keys, 1});
  if (dot_kernels_ != nullptr) dot_kernels_->enter();
  while (cursor.advance()) {
    // Call `enter` again after a poll, because the poll may run user code that undoes its set-up.
    if (stop.poll() && dot_kernels_ != nullptr) dot_kernels_->enter();
    if (stop.stopped()) break;
    // Each panel makes two calls: score and accumulate.
    scratch_.prefetch.fill({cursor.next()}, 2 * std::ssize(scratch_.panels.all()));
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
