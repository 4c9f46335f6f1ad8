// A backward pass with random options, and its check against a float64 reference.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <memory>

#include "attention/cpu/panel_terms.h"
#include "support/random_blocks.h"
#include "support/tensor.h"

namespace splitcore::test {

// Runs the tasks backwards on the calling thread, as if there were this many threads.
class BackwardsExecutor : public Executor {
 public:
  explicit BackwardsExecutor(int threads) : threads_(threads) {}
  int concurrency() const override { return threads_; }
  void run(int count, const std::function<void(int)>& task) override {
    while (count-- > 0) task(count);
  }

 private:
  int threads_;
};

class RandomBackward {
 public:
  RandomBackward(int seed, DType dtype) : random_(seed), dtype_(dtype) {
    // Wide rows make short key ranges, so that a small call has several rounds.
    const bool is_wide = random_.one_in(8);
    const int64_t batch = is_wide ? 1 : random_.between(1, 2);
    const int64_t kv_heads = is_wide ? 1 : random_.between(1, 2);
    group_ = random_.between(1, 3);
    const int64_t heads = kv_heads * group_;
    const int64_t queries = random_.between(1, is_wide ? 20 : 80);
    const int64_t keys = random_.between(1, 220);
    for (int64_t index = 0; index < batch; ++index) {
      q_lens_.push_back(index == 0 ? queries : random_.between(0, queries));
      kv_lens_.push_back(index == 0 ? keys : random_.between(0, keys));
    }
    const int64_t width = is_wide ? 700 : random_.pick<int64_t>({1, 7, 16, 33, 72});
    const int64_t v_width = random_.pick<int64_t>({1, 12, 41, 64});
    q_ = &draw({batch, heads, queries, width});
    k_ = &draw({batch, kv_heads, keys, width});
    v_ = &draw({batch, kv_heads, keys, v_width});
    d_out_ = &draw({batch, heads, queries, v_width});
    d_lse_ = &draw({batch, heads, queries, 1});
    inputs_ = {q_->stored.view(), k_->stored.view(), v_->stored.view()};
    if (random_.one_in(4)) {
      q_extra_ = &draw({batch, heads, queries, 9});
      k_extra_ = &draw({batch, random_.pick<int64_t>({1, kv_heads}), keys, 9});
      inputs_.qk_extra = {q_extra_->stored.view(), k_extra_->stored.view()};
    }
    options_ = {.sequences = {q_lens_, kv_lens_}, .mask = random_.mask(120)};
    options_.batch_invariant = random_.one_in(5);
    draw_scoring(Dims{batch, heads, queries, keys}, seed);
    if (random_.one_in(3))
      blocks_.draw(random_, {batch, heads, queries, keys}, kv_heads, options_.mask);
  }

  void run_and_check() {
    BackwardsExecutor executor(random_.pick({1, 2, 5, 64}));
    options_.executor = &executor;
    Tensor out(dtype_, d_out_->shape());
    Tensor lse(DType::kFloat32, {out.shape()[0], out.shape()[1], out.shape()[2]});
    attention(inputs_, {out.view(), lse.view()}, options_);
    const auto target = [](Variable* x) {
      return x != nullptr ? std::optional(x->gradient.view()) : std::nullopt;
    };
    Gradients gradients{target(q_),     target(k_),       target(v_),      target(bias_),
                        target(sinks_), target(q_extra_), target(k_extra_)};
    if (sinks_ != nullptr) gradients.sinks = as_vector(sinks_->gradient.view());
    attention_backward(inputs_, {out.view(), lse.view()},
                       {d_out_->stored.view(),
                        TensorView(d_lse_->values.view().data, DType::kFloat32, lse.shape())},
                       gradients, options_);

    for (int32_t b = 0; b < std::ssize(q_lens_); ++b) {
      for (int32_t h = 0; h < out.shape()[1]; ++h) {
        for (int32_t i = 0; i < q_lens_[b]; ++i) add_expected_row({b, h, i});
      }
    }
    for (Variable* x : {q_, k_, v_, bias_, sinks_, q_extra_, k_extra_}) {
      if (x != nullptr) check(*x);
    }
  }

 private:
  // An input, as float32 values and in the call's dtype, with its gradient and the reference's.
  struct Variable {
    Variable(DType dtype, const Dims& shape)
        : values(DType::kFloat32, shape),
          stored(dtype, shape),
          gradient(dtype, shape),
          expected(values.all<float>().size()),
          magnitudes(expected.size()) {}

    const Dims& shape() const { return values.shape(); }
    // The index of an element. An axis of size 1 broadcasts.
    int64_t at(int64_t a, int64_t b, int64_t c, int64_t d = 0) const {
      const Dims& size = shape();
      return ((a % size[0] * size[1] + b % size[1]) * size[2] + c % size[2]) * size[3] +
             d % size[3];
    }
    double operator[](int64_t index) { return values.all<float>()[index]; }
    // Adds a term to an element's gradient. `magnitude` is its size before any cancelling.
    void add(int64_t index, double term, double magnitude) {
      expected[index] += term;
      magnitudes[index] += std::abs(magnitude);
    }

    Tensor values;
    Tensor stored;
    Tensor gradient;
    std::vector<double> expected;
    std::vector<double> magnitudes;
  };

  static MutableTensorView as_vector(const MutableTensorView& view) {
    return {view.data, view.dtype, {view.shape[1]}};
  }

  // The values are multiples of 1/32 from -2 to 2, which every float dtype holds exactly.
  Variable& draw(const Dims& shape) {
    Variable& x = variables_.emplace_back(dtype_, shape);
    for (float& value : x.values.all<float>())
      value = static_cast<float>(random_.between(-64, 64)) / 32;
    convert(x.values, x.stored);
    std::ranges::fill(x.gradient.all<std::byte>(), std::byte{0xFF});  // NaN, unless it is written.
    return x;
  }

  void draw_scoring(Dims shape, int seed) {
    Scoring& scoring = options_.scoring;
    if (random_.one_in(4)) {
      sinks_ = &draw({1, shape[1], 1, 1});
      scoring.sinks = as_vector(sinks_->stored.view());
    }
    if (random_.one_in(3)) {
      for (int axis = 0; axis < 3; ++axis) shape[axis] = random_.pick<int64_t>({1, shape[axis]});
      bias_ = &draw(shape);
      for (float& value : bias_->values.all<float>()) value = value < -1 ? -INFINITY : value;
      convert(bias_->values, bias_->stored);
      scoring.bias = bias_->stored.view();
    }
    if (random_.one_in(4)) scoring.softcap = 2;
    if (random_.one_in(3)) scoring.dropout = {0.25, seed};
  }

  static double dot(Variable& a, int64_t at_a, Variable& b, int64_t at_b) {
    double sum = 0;
    for (int64_t d = 0; d < a.shape()[3]; ++d) sum += a[at_a + d] * b[at_b + d];
    return sum;
  }

  // Each key's factor from dropout. The portable kernels decide, so every set must agree with them.
  std::vector<double> dropout_factors(QueryRow row, int64_t keys) const {
    const auto kept = std::make_unique<bool[]>(keys);
    const CheckedDropout dropout =
        check_dropout(options_.scoring.dropout, Device::kCpu).value_or(CheckedDropout{});
    list_kept_keys(kPortableAttention, dropout, row, std::span(kept.get(), keys));
    std::vector<double> factors(kept.get(), kept.get() + keys);
    for (double& factor : factors) factor /= 1 - options_.scoring.dropout.probability;
    return factors;
  }

  // Adds one row's terms to the expected gradients, by the chain rule.
  void add_expected_row(QueryRow row) {
    const auto [b, h, i] = row;
    const int64_t keys = kv_lens_[b];
    const int64_t kv_head = h / group_;
    std::vector<std::pair<Variable*, Variable*>> pairs{{q_, k_}};
    if (q_extra_ != nullptr) pairs.emplace_back(q_extra_, k_extra_);
    const double scale = 1 / std::sqrt(q_->shape()[3] + (q_extra_ != nullptr ? 9 : 0));
    const std::vector<double> factors = dropout_factors(row, keys);

    std::vector<double> weights(keys);
    std::vector<double> d_weights(keys);
    std::vector<double> slopes(keys, scale);  // Of the score, with respect to the dot product.
    const double sink = sinks_ != nullptr ? std::exp((*sinks_)[h]) : 0;
    double total = sink;
    double mean = 0;
    for (int64_t j = 0; j < keys; ++j) {
      if (!sees(options_.mask, q_lens_[b], keys, i, j) || !blocks_.keep(b, h, i, j)) continue;
      double score = 0;
      for (const auto& [q, k] : pairs)
        score += scale * dot(*q, q->at(b, h, i), *k, k->at(b, kv_head, j));
      if (const auto cap = options_.scoring.softcap) {
        slopes[j] /= std::pow(std::cosh(score / *cap), 2);
        score = *cap * std::tanh(score / *cap);
      }
      weights[j] = std::exp(score + (bias_ != nullptr ? (*bias_)[bias_->at(b, h, i, j)] : 0));
      d_weights[j] = factors[j] * dot(*d_out_, d_out_->at(b, h, i), *v_, v_->at(b, kv_head, j));
      total += weights[j];
      mean += weights[j] * d_weights[j];
    }
    if (total == 0) return;

    const double offset = (*d_lse_)[d_lse_->at(b, h, i)] - mean / total;
    const double usual = 2 + std::sqrt(v_->shape()[3]);  // The usual size of a weight's gradient.
    if (sinks_ != nullptr) sinks_->add(h, sink / total * offset, sink / total * usual);
    const auto add_row = [](Variable& to, int64_t at_to, Variable& from, int64_t at_from,
                            double factor, double magnitude) {
      for (int64_t d = 0; d < to.shape()[3]; ++d)
        to.add(at_to + d, factor * from[at_from + d], magnitude * from[at_from + d]);
    };
    for (int64_t j = 0; j < keys; ++j) {
      const double weight = weights[j] / total;
      if (weight == 0) continue;
      const double d_score = weight * (d_weights[j] + offset);
      const double size = weight * (std::abs(d_weights[j]) + usual);
      add_row(*v_, v_->at(b, kv_head, j), *d_out_, d_out_->at(b, h, i), weight * factors[j],
              weight * factors[j]);
      if (bias_ != nullptr) bias_->add(bias_->at(b, h, i, j), d_score, size);
      for (const auto& [q, k] : pairs) {
        add_row(*q, q->at(b, h, i), *k, k->at(b, kv_head, j), d_score * slopes[j], size * scale);
        add_row(*k, k->at(b, kv_head, j), *q, q->at(b, h, i), d_score * slopes[j], size * scale);
      }
    }
  }

  // The tolerance is relative to each element's own terms, so an element with none must be 0.
  void check(Variable& x) const {
    Tensor gradient(DType::kFloat32, x.shape());
    convert(x.gradient, gradient);
    const double rounding = dtype_ == DType::kFloat32 ? 4e-6 : 0x1p-6;
    for (size_t index = 0; index < x.expected.size(); ++index) {
      ASSERT_NEAR(gradient.all<float>()[index], x.expected[index], rounding * x.magnitudes[index]);
    }
  }

  Random random_;
  DType dtype_;
  int64_t group_;
  std::vector<int64_t> q_lens_;
  std::vector<int64_t> kv_lens_;
  std::deque<Variable> variables_;
  Variable *q_, *k_, *v_, *d_out_, *d_lse_;
  Variable *q_extra_ = nullptr, *k_extra_ = nullptr, *bias_ = nullptr, *sinks_ = nullptr;
  RandomBlocks blocks_;
  Inputs inputs_;
  AttentionOptions options_;
};

}  // namespace splitcore::test
