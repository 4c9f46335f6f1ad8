// Lays out a backward pass's workspace, and runs its stages in order.
#include "attention/backward/run_backward.h"

#include <algorithm>
#include <memory>

#include "attention/backward/backward_driver.h"
#include "attention/backward/bias_gradient.h"
#include "attention/backward/row_terms.h"
#include "attention/backward/stages.h"
#include "runtime/thread_buffer.h"

namespace splitcore {
namespace {

// The time to read or write one element of a gradient, which decides how many workers are worth
// waking. It is an estimate for any CPU.
constexpr double kElementNs = 0.25;

double ns_to_move(const auto& array) {
  return static_cast<double>(array.row_count()) * static_cast<double>(array.width) * kElementNs;
}

// Takes a contiguous array with the sizes of `like`, but with this dtype and this many heads.
MutableRowArray take_array_like(Arena& arena, MutableRowArray like, DType dtype, int64_t heads) {
  like.dtype = dtype;
  like.heads = heads;
  like.element_stride_bytes = traits(dtype).bytes;
  like.token_stride_bytes = like.width * like.element_stride_bytes;
  like.head_stride_bytes = like.tokens * like.token_stride_bytes;
  like.batch_stride_bytes = like.batch > 1 ? heads * like.head_stride_bytes : 0;
  like.data = arena.take<std::byte>(like.batch * heads * like.head_stride_bytes);
  return like;
}

size_t task_scratch_bytes(const BackwardContext& context,
                          const std::optional<BiasPatches>& patches) {
  Arena for_rows;
  Arena for_rounds;
  Arena for_bias;
  const RowPreparer preparer(for_rows, context);
  const BackwardDriver driver(for_rounds, context);
  if (patches) const BiasSummer summer(for_bias, context, *patches);
  return std::max({for_rows.buffer_bytes(), for_rounds.buffer_bytes(), for_bias.buffer_bytes()});
}

std::optional<BiasPatches> patches_of(const BackwardContext& context, int workers) {
  if (!context.call.d_bias) return std::nullopt;
  return BiasPatches(context, *context.call.d_bias, workers);
}

class BackwardPass {
 public:
  // Takes the workspace from `arena`, and completes its own copy of `context` with it.
  BackwardPass(Arena& arena, const BackwardContext& context, std::span<const Round> rounds,
               const MachineModel& model, Executor& executor)
      : context_(context),
        call_(context.call),
        rounds_(rounds),
        patches_(patches_of(context, model.workers)),
        stages_(arena, executor, model, task_scratch_bytes(context, patches_)) {
    context_.row_terms = arena.take<RowTerms>(call_.out.row_count());
    int64_t slots = 0;
    for (const Round& round : rounds) slots = std::max(slots, round.slots());
    // The pieces of the bias's patches reuse the slots' memory.
    int64_t bytes = slots * context.tiling.key_sums_floats() * int64_t{sizeof(float)};
    if (patches_ && patches_->pieces > 1) {
      bytes = std::max<int64_t>(
          bytes, patches_->count * patches_->pieces * patches_->patch_size() * sizeof(double));
    }
    slots_ = reinterpret_cast<float*>(arena.take<std::byte>(bytes));
    for (size_t pair = 0; pair < call_.pairs.size(); ++pair) {
      const auto& d_rows = call_.pairs[pair].d_rows;
      if (d_rows && d_rows->dtype != DType::kFloat32 && rounds.size() > 1) {
        context_.carried_low_halves[pair] =
            take_array_like(arena, *d_rows, d_rows->dtype, d_rows->heads);
      }
      if (const auto& d_keys = call_.pairs[pair].d_keys) {
        context_.head_gradients[pair] =
            d_keys->heads == kv_heads()
                ? *d_keys
                : take_array_like(arena, *d_keys, DType::kFloat32, kv_heads());
      }
    }
  }

  void run() {
    prepare_rows();
    if (call_.d_sinks) write_sink_gradient(*call_.d_sinks);
    if (!call_.forward.varlen) zero_padding();
    for (const Round& round : rounds_) run_round(round);
    for (size_t pair = 0; pair < call_.pairs.size(); ++pair) {
      const auto& d_keys = call_.pairs[pair].d_keys;
      const auto& of_heads = context_.head_gradients[pair];
      if (d_keys && of_heads && d_keys->heads != of_heads->heads)
        sum_heads(read_only(*of_heads), *d_keys);
    }
    if (patches_) write_bias_gradient(*patches_);
  }

 private:
  int64_t kv_heads() const { return call_.forward.own.k.data.heads; }

  double rounds_ns() const {
    double total = 0;
    for (const Round& round : rounds_) total += round.cost();
    return total;
  }

  void prepare_rows() {
    const int64_t size = context_.tiling.block_rows;
    const int64_t group = call_.forward.group;
    std::vector<HeadRows> blocks;  // Those of KV head 0.
    for (int32_t sequence = 0; sequence < call_.forward.batch; ++sequence) {
      const int64_t heads = context_.heads_together(sequence);
      const int64_t rows = context_.band_of(sequence).queries() * heads;
      for (int64_t head = 0; head < group; head += heads) {
        for (int64_t first = 0; first < rows; first += size) {
          blocks.push_back({sequence, head, heads, {first, std::min(first + size, rows)}});
        }
      }
    }
    // It is not known yet which rows will be recomputed, so this takes as many workers as the
    // rounds.
    stages_.run_evenly(std::ssize(blocks) * kv_heads(), ns_to_move(call_.out) + rounds_ns(),
                       [&](int64_t index, Arena& scratch, StopCheck& stop) {
                         HeadRows rows = blocks[index % blocks.size()];
                         rows.first_head += index / std::ssize(blocks) * group;
                         RowPreparer(scratch, context_).prepare(rows, stop);
                       });
  }

  void write_sink_gradient(const MutableRowArray& gradient) {
    stages_.run_evenly(gradient.heads, ns_to_move(call_.out),
                       [&](int64_t head, Arena&, StopCheck&) {
                         const double sum = sink_gradient(context_, static_cast<int32_t>(head));
                         context_.write_sums(gradient, {0, head, 0}, 0, {&sum, 1});
                       });
  }

  // Zeroes the gradients of the slots that no sequence uses.
  void zero_padding() {
    const auto zero_outside = [&](const std::optional<MutableRowArray>& array,
                                  const TokenSpans& spans) {
      if (!array || (!spans.lens && !spans.starts)) return;
      stages_.run_evenly(
          array->batch * array->heads, ns_to_move(*array), [&](int64_t index, Arena&, StopCheck&) {
            const int64_t sequence = index / array->heads;
            const int64_t start = spans.start(sequence);
            for (const Range unused :
                 {Range{0, start}, Range{start + spans.length(sequence), array->tokens}}) {
              for (int64_t slot = unused.begin; slot < unused.end; ++slot) {
                context_.write_zeros(*array, {sequence, index % array->heads, slot});
              }
            }
          });
    };
    for (size_t pair = 0; pair < call_.pairs.size(); ++pair) {
      zero_outside(call_.pairs[pair].d_rows, call_.forward.queries);
      zero_outside(context_.head_gradients[pair], call_.forward.keys);
    }
  }

  void run_round(const Round& round) {
    stages_.run(round.worker_items, round.cost(),
                [&](int64_t index, Arena& scratch, StopCheck& stop) {
                  const BackwardItem* const next =
                      index + 1 < std::ssize(round.items) ? &round.items[index + 1] : nullptr;
                  BackwardDriver(scratch, context_).run(round.items[index], next, slots_, stop);
                });
    const BackwardTiling& tiling = context_.tiling;
    int64_t strips = 0;
    for (const SlotMerge& merge : round.merges) {
      strips = std::max(strips, ceil_div(merge.range.keys.size(), tiling.ranges.strip_keys));
    }
    const int64_t floats =
        round.slots() * strips * tiling.ranges.strip_keys * tiling.key_sums_pitch;
    stages_.run_evenly(std::ssize(round.merges) * strips, static_cast<double>(floats) * kElementNs,
                       [&](int64_t index, Arena&, StopCheck&) {
                         merge_slots(context_, round.merges[index / strips], index % strips,
                                     slots_);
                       });
  }

  // Writes the gradient of a k_extra that all KV heads share.
  void sum_heads(const RowArray& of_heads, const MutableRowArray& gradient) {
    stages_.run_evenly(
        gradient.row_count(), ns_to_move(of_heads), [&](int64_t row, Arena&, StopCheck&) {
          const RowIndex at = gradient.row_index(row);
          const auto width = static_cast<int>(gradient.width);
          std::array<double, kMaxWidth> sums;
          std::fill_n(sums.begin(), width, 0.0);
          for (int64_t head = 0; head < of_heads.heads; ++head) {
            const auto* const values =
                reinterpret_cast<const float*>(of_heads.row(at.outer, head, at.slot));
            context_.forward.kernels.vectors.add_to_doubles(sums.data(), 1, values, 1, 1, width);
          }
          context_.write_sums(gradient, at, 0, std::span(sums).first(width));
        });
  }

  void write_bias_gradient(const BiasPatches& patches) {
    const int64_t pieces = patches.pieces;
    const auto sums_of = [&](int64_t piece) {
      return reinterpret_cast<double*>(slots_) + piece * patches.patch_size();
    };
    const double writing_ns = ns_to_move(patches.gradient);
    stages_.run_evenly(patches.count * pieces, writing_ns + rounds_ns(),
                       [&](int64_t index, Arena& scratch, StopCheck& stop) {
                         BiasSummer summer(scratch, context_, patches);
                         if (pieces == 1) return summer.write_patch(index, stop);
                         summer.sum_piece(index / pieces, index % pieces, sums_of(index), stop);
                       });
    if (pieces == 1) return;
    stages_.run_evenly(patches.count, writing_ns * static_cast<double>(pieces),
                       [&](int64_t index, Arena&, StopCheck&) {
                         patches.write(context_, index, sums_of(index * pieces));
                       });
  }

  BackwardContext context_;
  const BackwardCall& call_;
  std::span<const Round> rounds_;
  std::optional<BiasPatches> patches_;
  Stages stages_;
  float* slots_;
};

// True if the call may round its weights and score gradients to bfloat16. In a short or narrow call
// too few of the rounding errors cancel, and up to 9% of such calls would miss the accuracy bound.
// A batch-invariant call cannot choose by the lengths of other sequences, and so never rounds.
bool may_round_to_bfloat16(const BackwardCall& call, std::span<const Band> bands) {
  constexpr int kLeastSize = 32;
  const HeadShape shape = HeadShape::of(call.forward);
  const auto is_long = [](const Band& band) {
    return std::min(band.queries(), band.keys().size()) >= kLeastSize;
  };
  return call.d_out().dtype == DType::kBFloat16 &&  // The inputs then are too.
         !call.batch_invariant && std::min(shape.qk_width, shape.v_width) >= kLeastSize &&
         std::ranges::any_of(bands, is_long);
}

}  // namespace

void run_backward(const BackwardCall& call, Executor* executor) {
  const AttentionCall& forward = call.forward;
  const Tiling forward_tiling(active_set(), HeadShape::of(forward));
  const BackwardTiling tiling(forward_tiling, call.pairs);
  const MachineModel model = forward_tiling.machine_model(usual_workers(executor));

  std::vector<Sequence> sequences(forward.batch);
  std::vector<Band> bands(forward.batch);
  place_sequences(forward, {}, [&](int64_t index, const Sequence& sequence) {
    sequences[index] = sequence;
    bands[index] = sequence.band;
  });
  const auto blocks = forward.mask->blocks ? std::make_unique<const BlockMask>(forward) : nullptr;
  const std::vector<Round> rounds = plan_backward(
      {bands, forward_tiling.shape.kv_heads, forward.group, call.batch_invariant, blocks.get()},
      model, tiling.ranges);

  const AttentionKernels& kernels = forward_tiling.kernels();
  const RunContext run{forward,
                       forward_tiling,
                       kernels,
                       *forward_tiling.set->rows,
                       sequences,
                       {},
                       {},
                       call.batch_invariant,
                       blocks ? blocks->grid_for(forward) : BlockGrid{}};
  const BackwardProducts& products =
      kernels.bfloat16 != nullptr && may_round_to_bfloat16(call, bands)
          ? *kernels.bfloat16->backward
          : kernels.backward->floats;
  const BackwardContext context{call, run, tiling, products, blocks.get()};
  Arena counter;
  const BackwardPass measured(counter, context, rounds, model, executor_or_default(executor));
  const ThreadBuffer memory(counter.buffer_bytes());
  Arena arena(memory.data());
  BackwardPass(arena, context, rounds, model, executor_or_default(executor)).run();
}

}  // namespace splitcore
