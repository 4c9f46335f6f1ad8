// Fits the `CostTerms` of a `CpuProfile` to this machine, and prints them. Its shapes are not the
// benchmark's, so `splitcore bench attention` then shows how well they predict.
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "attention/cpu/tiling.h"
#include "attention/plan/tile_line.h"
#include "runtime/instruction_set.h"
#include "splitcore/splitcore.h"

namespace splitcore {
namespace {

constexpr auto kTerms = std::to_array<std::pair<const char*, double CostTerms::*>>({
    {"prefill_multiply_add", &CostTerms::prefill_multiply_add},
    {"prefill_score", &CostTerms::prefill_score},
    {"decode_multiply_add", &CostTerms::decode_multiply_add},
    {"decode_score", &CostTerms::decode_score},
    {"masked_score", &CostTerms::masked_score},
    {"prefill_element", &CostTerms::prefill_element},
    {"decode_byte", &CostTerms::decode_byte},
    {"item_row", &CostTerms::item_row},
    {"item_element", &CostTerms::item_element},
});
using Terms = std::array<double, kTerms.size()>;

struct Shape {
  int64_t queries;
  int64_t keys;
  int64_t kv_heads;
  int64_t group;
  int width;
  DType dtype;
  Mask mask = {};
};

std::vector<Shape> shapes() {
  std::vector<Shape> all;
  for (const int width : {32, 96, 192}) {
    for (const auto& [queries, keys] :
         {std::pair{1000, 1000}, {48, 4000}, {4000, 40}, {200, 200}}) {
      all.push_back({queries, keys, 6, 1, width, DType::kFloat32});
    }
    all.push_back({700, 700, 2, 3, width, DType::kFloat32, Mask::causal()});
    all.push_back({3000, 3000, 4, 1, width, DType::kBFloat16, Mask::window(150)});
    for (const int64_t group : {1, 2, 4, 8, 16}) {
      all.push_back({1, 20'000, 4, group, width, DType::kBFloat16});
    }
    all.push_back({1, 20'000, 4, 4, width, DType::kFloat32});
  }
  for (const int64_t group : {3, 12, 16})
    all.push_back({1, 10'000, 1, group, 448, DType::kBFloat16});
  return all;
}

// How many nanoseconds of a worker's share each term stands for, at a value of 1.
Terms counts_of(const Shape& shape) {
  const Band band(shape.mask, 0, shape.queries, shape.keys);
  const Workload workload{{&band, 1}, shape.kv_heads, shape.group};
  const HeadShape head{shape.width, shape.width, shape.dtype, {}, shape.kv_heads, shape.group};
  const CpuProfile& usual = profile_of_this_cpu(active_set().unit);
  const auto share = [&](const CpuProfile& profile) {
    const MachineModel model =
        Tiling(active_set(), head, cache_sizes(), profile).machine_model(get_num_threads());
    return static_cast<double>(TileLine(workload, model).total_cost()) / get_num_threads();
  };
  Terms counts{};
  for (size_t term = 0; term < kTerms.size(); ++term) {
    CpuProfile raised = usual;
    raised.costs.*kTerms[term].second += 1;
    counts[term] = share(raised) - share(usual);
  }
  return counts;
}

class Timer {
 public:
  // Each word is a small float32, and two small bfloat16 values.
  Timer() : memory_(size_t{128} << 20), out_(size_t{8} << 20) {
    std::mt19937 random;
    for (uint32_t& word : memory_) word = (random() & 0x807F807F) | 0x3F003F00;
  }

  // Each call finds its inputs out of the cache.
  double nanoseconds(const Shape& shape) {
    const Dims q{1, shape.kv_heads * shape.group, shape.queries, shape.width};
    const Dims kv{1, shape.kv_heads, shape.keys, shape.width};
    const Inputs inputs{next(q, shape.dtype), next(kv, shape.dtype), next(kv, shape.dtype)};
    const auto start = std::chrono::steady_clock::now();
    attention(inputs, {{out_.data(), shape.dtype, q}}, {.mask = shape.mask});
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
        .count();
  }

 private:
  TensorView next(const Dims& shape, DType dtype) {
    const size_t words = shape[1] * shape[2] * shape[3];
    if (used_ + words > memory_.size()) used_ = 0;
    return {memory_.data() + std::exchange(used_, used_ + words), dtype, shape};
  }

  std::vector<uint32_t> memory_;
  std::vector<uint32_t> out_;
  size_t used_ = 12;  // Past malloc's header, to a cache line.
};

double predict(const Terms& counts, const Terms& terms) {
  return std::inner_product(counts.begin(), counts.end(), terms.begin(), 0.0);
}

// Least squares of the relative errors, with no negative term, by coordinate descent.
Terms fit(const std::vector<Terms>& counts, const std::vector<double>& times) {
  Terms terms{};
  for (int round = 0; round < 20'000; ++round) {
    for (size_t term = 0; term < terms.size(); ++term) {
      double slope = 0;
      double curvature = 0;
      for (size_t shape = 0; shape < times.size(); ++shape) {
        const double weight = counts[shape][term] / times[shape];
        slope += weight * (1 - predict(counts[shape], terms) / times[shape]);
        curvature += weight * weight;
      }
      terms[term] = std::max(0.0, terms[term] + slope / curvature);
    }
  }
  return terms;
}

}  // namespace
}  // namespace splitcore

int main() {
  using namespace splitcore;
  const std::vector<Shape> all = shapes();
  std::vector<Terms> counts;
  std::ranges::transform(all, std::back_inserter(counts), counts_of);
  Timer timer;
  std::vector<double> times(all.size(), INFINITY);
  for (int round = 0; round < 100; ++round) {
    for (size_t shape = 0; shape < all.size(); ++shape) {
      times[shape] = std::min(times[shape], timer.nanoseconds(all[shape]));
    }
  }

  const Terms terms = fit(counts, times);
  std::vector<double> errors(all.size());
  for (size_t shape = 0; shape < all.size(); ++shape) {
    errors[shape] = std::abs(predict(counts[shape], terms) / times[shape] - 1);
  }
  std::ranges::sort(errors);
  for (size_t term = 0; term < terms.size(); ++term) {
    std::printf(".%s = %.3g,\n", kTerms[term].first, terms[term]);
  }
  std::printf("Over %zu shapes on %s, the median error is %.0f%% and the worst %.0f%%.\n",
              all.size(), active_set().name, 100 * errors[errors.size() / 2], 100 * errors.back());
}
