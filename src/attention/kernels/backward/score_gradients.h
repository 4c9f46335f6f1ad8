// The element-wise kernels of the backward pass, which lie between its matrix products.
#pragma once

#include "attention/kernels/backward_table.h"
#include "attention/kernels/dropout.h"
#include "attention/kernels/exp.h"

namespace splitcore {
namespace {

// Does the work of `differentiate_softmax` for one vector of rows.
template <int kRows, bool kDrops>
SPLITCORE_INLINE void differentiate_rows(const PanelRowTerms& terms, const PanelDropout* dropout,
                                         int first_row, int keys, float* scores, float* products) {
  constexpr int kGroupKeys = 4;                // Interleaved, to hide the latency of exp2.
  constexpr float kSoleWeight = 1 - 0x1p-22F;  // A weight of 1, give or take its rounding.
  const auto term = [first_row](const float* of_rows) { return load(of_rows + first_row); };
  for (int first = 0; first < keys; first += kGroupKeys) {
    Vec powers[kGroupKeys];
    SPLITCORE_UNROLL
    for (int i = 0; i < kGroupKeys; ++i) {
      // A recomputed score may exceed the lse by a rounding error.
      const Vec below_top = term(terms.top) - load(scores + (first + i) * kRows + first_row);
      powers[i] = maximum(Vec{}, below_top) * -kLog2E;
    }
    exp2(powers, Exp2Terms::kExact);
    SPLITCORE_UNROLL
    for (int i = 0; i < kGroupKeys; ++i) {
      const int at = (first + i) * kRows + first_row;
      const IntVec is_visible = load(scores + at) != -kInfinity;
      const Vec weight = powers[i] * term(terms.normaliser);
      Vec factor = term(terms.kept_factor);
      Vec d_weight = load(products + at);
      if constexpr (kDrops) {
        factor = are_kept(*dropout, first_row, IntVec{} + (first + i)) ? factor : Vec{};
        d_weight *= factor;
      }
      const Vec has_rivals = weight < kSoleWeight ? splat(1) : Vec{};
      const Vec excess = d_weight - term(terms.mean_gradient);
      const Vec d_score = weight * multiply_add(excess, has_rivals, term(terms.d_lse));
      store(scores + at, is_visible ? weight * factor : Vec{});
      store(products + at, is_visible ? d_score : Vec{});
    }
  }
}

// Recomputes the weights, and takes the gradient back through dropout and the softmax:
//
//   weight   = exp(score - top) * normaliser
//   factor   = kept_factor, or 0 if dropout drops the weight
//   scores   <- weight * factor
//   products <- weight * (product * factor - mean_gradient + d_lse)
//
// Both results are exactly 0 for a hidden key, whatever its product is. If a row has all of its
// weight on one key, that key's product * factor equals the mean. The two were rounded differently,
// so their difference is taken as 0.
//
// Both arrays are float32 [keys][kRows], with room for kScoreSlackKeys more keys.
template <int kRows>
void differentiate_softmax(const PanelRowTerms& terms, const PanelDropout* dropout, int keys,
                           float* scores, float* products) noexcept {
  for (int first_row = 0; first_row < kRows; first_row += kLanes) {
    if (dropout != nullptr) {
      differentiate_rows<kRows, true>(terms, dropout, first_row, keys, scores, products);
    } else {
      differentiate_rows<kRows, false>(terms, dropout, first_row, keys, scores, products);
    }
  }
}

inline void add_weighted_products(const float* weights, const float* products, int rows, int keys,
                                  const PanelSoftmax& state, float* sums) noexcept {
  for (int row = 0; row < rows; row += kLanes) {
    Vec sum{};
    for (int at = row; at < keys * rows; at += rows) {
      const Vec weight = load(weights + at);
      sum = multiply_add(weight, weight == 0 ? Vec{} : load(products + at), sum);
    }
    store(sums + row, multiply_add(load(sums + row), load(state.rescale + row), sum));
  }
}

// The slope of cap * tanh(score / cap) is 1 - tanh^2. A gradient of 0 stays 0, because the score of
// a hidden key may be NaN.
inline void differentiate_soft_cap(float cap, const float* capped, int count,
                                   float* gradients) noexcept {
  for (int i = 0; i < count; i += kLanes) {
    const Vec tangent = load(capped + i) / cap;
    const Vec gradient = load(gradients + i);
    store(gradients + i, gradient == 0 ? Vec{} : gradient * ((1 - tangent) * (1 + tangent)));
  }
}

inline float dot(const float* a, const float* b, int count) noexcept {
  Vec sums{};
  for (int i = 0; i < count; i += kLanes) sums = multiply_add(load(a + i), load(b + i), sums);
  return ScoreLayout<1>::total(sums)[0];
}

}  // namespace
}  // namespace splitcore
