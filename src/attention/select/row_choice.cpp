#include "attention/select/row_choice.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "attention/geometry/softmax_state.h"

namespace splitcore {
namespace {

// The buckets of one pass, and the most candidates that are sorted without a pass. Both were timed
// on Zen 3, with 2,048 causal tokens in blocks of 16.
constexpr int kMassBuckets = 32;
constexpr size_t kMostSortedCandidates = 8;

}  // namespace

RowChooser::RowChooser(Arena& arena, const SelectCall& call, const AttentionKernels& kernels)
    : call_(call),
      kernels_(kernels),
      masses_(arena.take<float>(call.columns.count() + kScoreSlackKeys)),
      candidates_(arena.take<Candidate>(call.columns.count())),
      buckets_(arena.take<uint8_t>(call.columns.count())),
      kept_(arena.take<uint8_t>(call.columns.count())) {}

void RowChooser::choose(RowIndex row, Range columns, const float* scores, const float* log_pairs) {
  const int64_t all_columns = call_.columns.count();
  std::fill_n(kept_, all_columns, 0);

  // The softmax kernel turns each finite estimate into a mass, relative to the row's largest.
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    const float log_mass = scores[column] + log_pairs[column];
    masses_[column - columns.begin] = std::isfinite(log_mass) ? log_mass : kMinusInfinity;
  }
  PanelSoftmax softmax;
  std::fill_n(softmax.max, kMaxLanes, kMinusInfinity);
  std::fill_n(softmax.sum, kMaxLanes, 0);
  kernels_.decode[0].softmax(masses_, static_cast<int>(columns.size()), /*maxima=*/nullptr,
                             softmax);

  const Range diagonal = diagonal_of(row);
  Allowance allowance{call_.keep_mass * softmax.sum[0], call_.top_k};
  // With a `keep_mass` of 1, neither rounding nor underflow may cost the row a block.
  if (call_.keep_mass == 1) allowance.mass = std::numeric_limits<double>::infinity();
  size_t count = 0;
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    if (log_pairs[column] == kMinusInfinity) continue;
    const float log_mass = scores[column] + log_pairs[column];
    const float mass = masses_[column - columns.begin];
    if (column == 0 || diagonal.contains({column, column + 1}) || !std::isfinite(log_mass)) {
      kept_[column] = 1;
      allowance.mass -= mass;
      --allowance.blocks;
    } else {
      candidates_[count++] = {log_mass, mass, static_cast<int32_t>(column)};
    }
  }
  if (allowance.is_open()) keep_largest({candidates_, count}, allowance);

  std::byte* const chosen = call_.chosen.row(row);
  const int64_t stride = call_.chosen.element_stride_bytes;
  if (stride == 1) {
    std::copy_n(kept_, all_columns, reinterpret_cast<uint8_t*>(chosen));
  } else {
    for (int64_t i = 0; i < all_columns; ++i) chosen[i * stride] = std::byte{kept_[i]};
  }
}

Range RowChooser::diagonal_of(RowIndex row) const {
  const Band band = call_.attention.band(row.outer);
  // A position may be far outside the keys. Clamping it makes it fit in an integer.
  const auto position = static_cast<int64_t>(std::clamp(
      band.position(), -static_cast<double>(band.queries()), static_cast<double>(band.keys().end)));
  const Range queries = call_.rows.tokens_of(row.slot);
  return call_.columns.blocks_of(
      intersect(band.keys(), {position + queries.begin, position + queries.end}));
}

std::span<RowChooser::Candidate> RowChooser::keep_top_buckets(std::span<Candidate> candidates,
                                                              Allowance& allowance) {
  float lowest = candidates.front().log_mass;
  float highest = lowest;
  for (const Candidate& candidate : candidates) {
    lowest = std::min(lowest, candidate.log_mass);
    highest = std::max(highest, candidate.log_mass);
  }
  if (lowest == highest) return candidates;

  // Bucket 0 has the largest estimates. In float64, the difference of two cannot overflow.
  const double top = highest;
  const double buckets_per_unit = (kMassBuckets - 0.5) / (top - lowest);
  std::array<Allowance, kMassBuckets> totals{};
  for (size_t i = 0; i < candidates.size(); ++i) {
    const auto bucket = static_cast<int>((top - candidates[i].log_mass) * buckets_per_unit);
    buckets_[i] = static_cast<uint8_t>(bucket);
    totals[bucket].mass += candidates[i].mass;
    ++totals[bucket].blocks;
  }
  int last = 0;
  for (; last < kMassBuckets; ++last) {
    const Allowance rest{allowance.mass - totals[last].mass,
                         allowance.blocks - totals[last].blocks};
    if (!rest.is_open()) break;
    allowance = rest;
  }

  // This loop has no branch, because a candidate's bucket cannot be predicted.
  uint8_t* const kept = kept_;
  const uint8_t* const buckets = buckets_;
  size_t count = 0;
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Candidate candidate = candidates[i];
    const int bucket = buckets[i];
    kept[candidate.column] = bucket < last ? 1 : 0;
    candidates[count] = candidate;
    count += bucket == last ? 1 : 0;
  }
  return candidates.first(count);
}

void RowChooser::keep_largest(std::span<Candidate> candidates, Allowance allowance) {
  while (candidates.size() > kMostSortedCandidates) {
    const size_t before = candidates.size();
    candidates = keep_top_buckets(candidates, allowance);
    if (candidates.size() == before) break;
  }
  std::ranges::sort(candidates, [](const Candidate& a, const Candidate& b) {
    return a.log_mass != b.log_mass ? a.log_mass > b.log_mass : a.column < b.column;
  });
  for (const Candidate& candidate : candidates) {
    if (!allowance.is_open()) return;
    kept_[candidate.column] = 1;
    allowance.mass -= candidate.mass;
    --allowance.blocks;
  }
}

}  // namespace splitcore
