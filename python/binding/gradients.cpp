// Binds the backward passes of attention and merge.
#include "splitcore/gradients.h"

#include <vector>

#include "attention/backward/run_backward.h"
#include "attention/cpu/panel_terms.h"
#include "attention_options.h"
#include "bindings.h"
#include "native_call.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;

// Runs `splitcore.attention_backward`. `gradients` has an array or None for each field of
// `Gradients`, in order.
void run_attention_backward(nb::handle q, nb::handle k, nb::handle v, nb::handle layout,
                            const BorrowedOptions* options, const BorrowedMask* mask,
                            bool batch_invariant, nb::handle out, nb::handle lse, nb::handle d_out,
                            nb::handle d_lse, const nb::list& gradients, bool has_all_keys) {
  BorrowedViews views;
  const Inputs inputs = borrow_inputs(views, q, k, v, layout, options);
  const PartialResult result{views.view(out, "out"), views.view(lse, "lse")};
  const OutputGradients incoming{views.view(d_out, "d_out"), views.optional_view(d_lse, "d_lse")};
  const auto field = [&](size_t index) {
    return views.optional_mutable_view(gradients[index], "a gradient");
  };
  const Gradients targets{field(0), field(1), field(2), field(3), field(4), field(5), field(6)};
  AttentionOptions all = attention_options(options, mask);
  all.batch_invariant = batch_invariant;
  PrivateInputs more{.has_all_keys = has_all_keys, .partial_blocks = partial_blocks_of(mask)};
  if (options != nullptr) more.out_residue = options->out_residue;
  const NativeCall native;
  run_backward(check_backward(inputs, result, incoming, targets, all, more), nullptr);
}

// Runs `merge_backward`. The caller has checked that the four lists have the same length.
void run_merge_backward(const nb::list& outs, const nb::list& lses, nb::handle d_out,
                        nb::handle d_lse, const nb::list& d_outs, const nb::list& d_lses) {
  BorrowedViews views;
  std::vector<PartialResult> parts;
  std::vector<Outputs> gradients;
  for (size_t index = 0; index < outs.size(); ++index) {
    parts.push_back({views.view(outs[index], "outs"), views.view(lses[index], "lses")});
    gradients.push_back(
        {views.mutable_view(d_outs[index], "d_outs"), views.mutable_view(d_lses[index], "d_lses")});
  }
  const OutputGradients incoming{views.view(d_out, "d_out"), views.optional_view(d_lse, "d_lse")};
  const NativeCall native;
  merge_backward(parts, incoming, gradients);
}

// Returns NumPy booleans [heads, queries, keys]: the weights that dropout keeps in one sequence.
auto kept_weights(double probability, uint64_t seed, int32_t sequence, size_t heads, size_t queries,
                  size_t keys) {
  const CheckedDropout dropout =
      check_dropout({probability, seed}, Device::kCpu).value_or(CheckedDropout{});
  auto* const kept = new bool[heads * queries * keys];
  const nb::capsule owner(kept, [](void* memory) noexcept { delete[] static_cast<bool*>(memory); });
  for (size_t row = 0; row < heads * queries; ++row) {
    const QueryRow place{sequence, static_cast<int32_t>(row / queries),
                         static_cast<int32_t>(row % queries)};
    list_kept_keys(*active_set().attention, dropout, place, {kept + row * keys, keys});
  }
  return nb::ndarray<nb::numpy, bool>(kept, {heads, queries, keys}, owner);
}

}  // namespace

void bind_gradients(nb::module_& module) {
  module.def("attention_backward", &run_attention_backward, "q"_a, "k"_a, "v"_a, "layout"_a.none(),
             "options"_a.none(), "mask"_a.none(), "batch_invariant"_a, "out"_a, "lse"_a, "d_out"_a,
             "d_lse"_a.none(), "gradients"_a, "has_all_keys"_a);
  module.def("merge_backward", &run_merge_backward, "outs"_a, "lses"_a, "d_out"_a, "d_lse"_a.none(),
             "d_outs"_a, "d_lses"_a);
  module.def("kept_weights", &kept_weights, "dropout"_a, "seed"_a, "sequence"_a, "heads"_a,
             "queries"_a, "keys"_a);
}

}  // namespace splitcore::binding
