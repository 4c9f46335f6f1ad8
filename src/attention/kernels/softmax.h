// The online softmax, which turns a strip's scores into weights.
#pragma once

#include "attention/kernels/exp.h"
#include "attention/kernels/kernel_table.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// The two classes below make the weights of one vector of rows, given the rows' greatest scores.
//
//   weigh(x)            Replaces scores by their weights, and adds those up.
//   rescale_from(max)   The factor that brings the weights under an earlier maximum to this scale.
//   update(state, ...)  Multiplies the rows' sums by that factor, and adds the new weights.

// A weight is exp(score - max).
class ExactWeights {
 public:
  // A row that has seen no key yet must not subtract minus infinity from itself.
  SPLITCORE_INLINE explicit ExactWeights(Vec max) : base_(max == -kInfinity ? Vec{} : max) {}

  template <int kCount>
  SPLITCORE_INLINE void weigh(Vec (&x)[kCount]) {
    SPLITCORE_UNROLL
    for (Vec& score : x) score = (score - base_) * kLog2E;
    exp2(x, Exp2Terms::kExact);
    SPLITCORE_UNROLL
    for (const Vec& weight : x) sum_ += weight;
  }

  SPLITCORE_INLINE Vec rescale_from(Vec old_max) const {
    Vec rescale[1] = {(old_max - base_) * kLog2E};
    exp2(rescale, Exp2Terms::kExact);
    return rescale[0];
  }

  template <class Layout>
  SPLITCORE_INLINE void update(PanelSoftmax& state, int first, Vec rescale) const {
    store(state.sum + first, multiply_add(load(state.sum + first), rescale, Layout::total(sum_)));
  }

 private:
  Vec base_;
  Vec sum_{};
};

// A weight is e^score / 2^shift, rounded to bfloat16, where 2^shift is the power of two nearest to
// e^max. Its mantissa thus depends on the score alone, and rescaling it is exact. So a key gets the
// same weight however the row's keys are divided into strips, parts and calls.
//
// A huge maximum, as under a bias of the lowest float, is first subtracted from the scores.
class RoundedWeights {
 public:
  SPLITCORE_INLINE explicit RoundedWeights(Vec max)
      : base_((is_moderate(max) | (max == -kInfinity)) ? Vec{} : max),
        top_(is_moderate(max) ? max : Vec{}),
        shift_(shift_for(top_)) {}

  template <int kCount>
  SPLITCORE_INLINE void weigh(Vec (&x)[kCount]) {
    SPLITCORE_UNROLL
    for (Vec& score : x) score = multiply_add(score - base_, splat(kLog2E), -shift_);
    exp2(x, Exp2Terms::kRough);
    SPLITCORE_UNROLL
    for (Vec& weight : x) {
      unrounded_sum_ += weight;
      weight = from_bits((bits_of(weight) + 0x8000) & 0xFFFF0000);
      sum_ += weight;
    }
  }

  SPLITCORE_INLINE Vec rescale_from(Vec old_max) const {
    const IntVec moderate = is_moderate(old_max);
    Vec rescale[1] = {multiply_add((moderate ? Vec{} : old_max) - base_, splat(kLog2E),
                                   shift_for(moderate ? old_max : Vec{}) - shift_)};
    exp2(rescale, Exp2Terms::kRough);
    return rescale[0];
  }

  template <class Layout>
  SPLITCORE_INLINE void update(PanelSoftmax& state, int first, Vec rescale) const {
    const Vec residue = Layout::total(unrounded_sum_ - sum_);
    // The rounding may turn a NaN into a zero, so the sum takes any NaN from the residue.
    const Vec sum = Layout::total(sum_) + residue * 0;
    store(state.sum + first, multiply_add(load(state.sum + first), rescale, sum));
    store(state.residue + first, multiply_add(load(state.residue + first), rescale, residue));
    store(state.log2_top_weight + first, multiply_add(top_, splat(kLog2E), -shift_));
  }

 private:
  SPLITCORE_INLINE static IntVec is_moderate(Vec max) { return magnitude(max) < 0x1p16F; }
  SPLITCORE_INLINE static Vec shift_for(Vec max) {
    return multiply_add(max, splat(kLog2E), splat(kRounder)) - kRounder;
  }

  Vec base_;  // What is subtracted from the scores.
  Vec top_;   // The greatest score, less `base_`.
  Vec shift_;
  Vec sum_{};
  Vec unrounded_sum_{};
};

// Advances the online softmax over one strip. For each row, it computes:
//
//   state.max = max(state.max, the row's scores)
//   state.rescale = the factor that brings earlier weights to the scale of the new maximum
//   the weights
//   state.sum = state.sum * state.rescale + the sum of the row's weights
//
// `scores` is float32 [keys][kRows], with room for kScoreSlackKeys more keys. The weights go to
// put(group, first, weights), as one vector for each of several groups of keys (see ScoreLayout),
// from `group` on. `first` is the vector's offset in its group. Weights after the last key are
// zero.
template <int kRows, class Weights, class Put>
SPLITCORE_INLINE void make_weights(float* scores, int keys, PanelSoftmax& state, const Put& put) {
  using Layout = ScoreLayout<kRows>;
  // Each iteration takes this many of ScoreLayout's groups of keys, to hide their latency.
  constexpr int kGroups = smaller(4, kScoreSlackKeys / Layout::kKeys);
  constexpr int kIterationFloats = kGroups * Layout::kFloats;
  float* const end = scores + keys * kRows;
  // Pad with hidden scores, so that the loops below need no special last iteration.
  SPLITCORE_UNROLL
  for (int i = 0; i < kIterationFloats; i += kLanes) store(end + i, splat(-kInfinity));

  for (int first = 0; first < Layout::kFloats; first += kLanes) {
    const Vec old_max = load(state.max + first);
    Vec tops[kGroups];
    SPLITCORE_UNROLL
    for (Vec& top : tops) top = old_max;
    for (const float* at = scores; at < end; at += kIterationFloats) {
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        tops[i] = maximum(load(at + i * Layout::kFloats + first), tops[i]);
      }
    }
    SPLITCORE_UNROLL
    for (int i = 1; i < kGroups; ++i) tops[0] = maximum(tops[i], tops[0]);
    const Vec new_max = Layout::across_keys(tops[0], [](Vec a, Vec b) { return maximum(a, b); });
    Weights weights(new_max);
    const Vec rescale = weights.rescale_from(old_max);

    for (int64_t group = 0; group * Layout::kKeys < keys; group += kGroups) {
      Vec x[kGroups];
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroups; ++i) x[i] = load(scores + (group + i) * Layout::kFloats + first);
      weights.weigh(x);
      put(group, first, x);
    }
    store(state.max + first, new_max);
    store(state.rescale + first, rescale);
    weights.template update<Layout>(state, first, rescale);
  }
}

// Replaces the scores by their weights, which are zero after the last key up to a whole vector.
template <int kRows, class Weights>
void softmax_strip(float* scores, int keys, PanelSoftmax& state) noexcept {
  const auto put = [scores](int64_t group, int first, const auto& weights)
      __attribute__((always_inline)) {
    SPLITCORE_UNROLL
    for (const Vec& of_group : weights) {
      store(scores + group++ * ScoreLayout<kRows>::kFloats + first, of_group);
    }
  };
  make_weights<kRows, Weights>(scores, keys, state, put);
}

}  // namespace
}  // namespace splitcore
