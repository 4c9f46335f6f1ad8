// The online softmax, which turns a strip's scores into weights.
#pragma once

#include "attention/kernels/exp.h"
#include "attention/kernels/kernel_table.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// The two classes below make the weights of one vector of rows, given the rows' greatest scores.
//
//   prepare(...)        Comes first. It gets the scores, as every `step`-th of `floats` floats.
//   weigh(x)            Replaces scores by their weights, and adds those up.
//   rescale_from(max)   The factor that brings the weights under an earlier maximum to this scale.
//   update(state, ...)  Multiplies the rows' sums by that factor, and adds the new weights.

// A weight is exp(score - max).
class ExactWeights {
 public:
  // A row that has seen no key yet must not subtract minus infinity from itself.
  SPLITCORE_INLINE explicit ExactWeights(Vec max) : base_(max == -kInfinity ? Vec{} : max) {}

  SPLITCORE_INLINE void prepare(float* /*scores*/, int /*floats*/, int /*step*/) const {}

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

  SPLITCORE_INLINE void prepare(float* scores, int floats, int step) const {
    if (__builtin_expect(!any(base_ != 0), true)) return;
    for (int at = 0; at < floats; at += step) store(scores + at, load(scores + at) - base_);
  }

  template <int kCount>
  SPLITCORE_INLINE void weigh(Vec (&x)[kCount]) {
    SPLITCORE_UNROLL
    for (Vec& score : x) score = multiply_add(score, splat(kLog2E), -shift_);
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

// One panel's scores over one strip, as float32 [keys][kRows], with room for kScoreSlackKeys more
// keys. In the functions below, `first` is the offset of a vector in its group: see ScoreLayout.
template <int kRows>
class StripScores {
 public:
  using Layout = ScoreLayout<kRows>;

  // `maxima` is null, or has each row's greatest score.
  SPLITCORE_INLINE StripScores(float* scores, int keys, const float* maxima)
      : scores_(scores), keys_(keys) {
    // Pad with hidden scores, so that no loop needs a special last iteration.
    SPLITCORE_UNROLL
    for (int i = 0; i < kIterationFloats; i += kLanes) {
      store(scores + keys * kRows + i, splat(-kInfinity));
    }
    for (int first = 0; first < Layout::kFloats; first += kLanes) {
      maxima_[first / kLanes] = maxima != nullptr ? load(maxima + first) : find_maxima(first);
    }
  }

  SPLITCORE_INLINE Vec maxima(int first) const { return maxima_[first / kLanes]; }

  // Advances the online softmax of one vector of rows. For each row, it computes:
  //
  //   state.max = max(state.max, the row's scores)
  //   state.rescale = the factor that brings earlier weights to the scale of the new maximum
  //   the weights
  //   state.sum = state.sum * state.rescale + the sum of the row's weights
  //
  // The weights go to put(group, weights), as one vector for each of several groups of keys, from
  // `group` on. Weights after the last key are zero.
  template <class Weights, class Put>
  SPLITCORE_INLINE void weigh(int first, PanelSoftmax& state, const Put& put) const {
    const Vec old_max = load(state.max + first);
    const Vec new_max = maximum(maxima(first), old_max);
    Weights weights(new_max);
    const Vec rescale = weights.rescale_from(old_max);
    weights.prepare(scores_ + first, keys_ * kRows, Layout::kFloats);
    for (int64_t group = 0; group * Layout::kKeys < keys_; group += kGroups) {
      Vec x[kGroups];
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroups; ++i) x[i] = load(at(group + i, first));
      weights.weigh(x);
      put(group, x);
    }
    store(state.max + first, new_max);
    store(state.rescale + first, rescale);
    weights.template update<Layout>(state, first, rescale);
  }

  // Overwrites the scores from which these weights were made.
  template <int kCount>
  SPLITCORE_INLINE void replace(int64_t group, int first, const Vec (&weights)[kCount]) const {
    SPLITCORE_UNROLL
    for (int i = 0; i < kCount; ++i) store(at(group + i, first), weights[i]);
  }

 private:
  // Each iteration takes this many groups of keys, to hide their latency.
  static constexpr int kGroups = smaller(4, kScoreSlackKeys / Layout::kKeys);
  static constexpr int kIterationFloats = kGroups * Layout::kFloats;

  SPLITCORE_INLINE float* at(int64_t group, int first) const {
    return scores_ + group * Layout::kFloats + first;
  }

  SPLITCORE_INLINE Vec find_maxima(int first) const {
    Vec tops[kGroups];
    SPLITCORE_UNROLL
    for (Vec& top : tops) top = splat(-kInfinity);
    for (int64_t group = 0; group * Layout::kKeys < keys_; group += kGroups) {
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroups; ++i) tops[i] = maximum(load(at(group + i, first)), tops[i]);
    }
    SPLITCORE_UNROLL
    for (int i = 1; i < kGroups; ++i) tops[0] = maximum(tops[i], tops[0]);
    return Layout::greatest(tops[0]);
  }

  float* scores_;
  int keys_;
  Vec maxima_[Layout::kVectors];
};

// Replaces the scores by their weights, which are zero after the last key up to a whole vector.
template <int kRows, class Weights>
void softmax_strip(float* scores, int keys, const float* maxima, PanelSoftmax& state) noexcept {
  const StripScores<kRows> strip(scores, keys, maxima);
  for (int first = 0; first < ScoreLayout<kRows>::kFloats; first += kLanes) {
    strip.template weigh<Weights>(
        first, state, [&](int64_t group, const auto& weights) __attribute__((always_inline)) {
          strip.replace(group, first, weights);
        });
  }
}

}  // namespace
}  // namespace splitcore
