#include "runtime/cpu_profile.h"

#include <initializer_list>

namespace splitcore {
namespace {

// A size of strips that is so large that it never shortens one.
constexpr double kNoLimit = 64;

// Measured with `splitcore bench attention neighbours int8-compute` and `fit_costs`, on two cores
// of an EPYC with 32 KiB of L1 and 512 KiB of L2.
constexpr CpuProfile kZen3Avx2{
    .name = "Zen 3, AVX2",
    .blocks = {.evidence = Evidence::kMeasured,
               .most_decode_rows = 16,
               .most_unstaged_decode_rows = 16,
               .prefills_from_stored_values = false,
               .least_int8_panels = 2,
               .row_block_of_l2 = 5.0 / 8,
               .prefill_tile_of_l2 = 1.0 / 4,
               .decode_tile_of_l2 = 5.0 / 32,
               .least_block_rows = 96,
               .most_block_rows = 512,
               .decode_strip = {.usual_of_l1 = 5.0 / 4,
                                .most_few_rows = 8,
                                .few_rows_of_l1 = 5.0 / 8,
                                .paged_few_rows_of_l1 = 5.0 / 8,
                                .paged_of_l1 = kNoLimit,
                                .quantized_factor = 1}},
    .prefetch = {.evidence = Evidence::kMeasured,
                 .into_l1 = false,
                 .chunks_between_kernels = 0,
                 .decode_strips_ahead = 1,
                 .decode_tiles_per_lookup = 2},
    .costs = {.evidence = Evidence::kMeasured,
              .prefill_multiply_add = 0.0217,
              .prefill_score = 0.353,
              .decode_multiply_add = 0.0187,
              .decode_score = 0.589,
              .masked_score = 0.557,
              .prefill_element = 0.105,
              .decode_byte = 0.0565,
              .item_row = 26.9,
              .item_element = 0.487},
};

// Measured in the same way, on two cores of an EPYC with 48 KiB of L1 and 1 MiB of L2.
constexpr CpuProfile kZen5Avx512 = [] {
  CpuProfile profile = kZen3Avx2;
  profile.name = "Zen 5, AVX-512";
  profile.blocks.most_unstaged_decode_rows = 12;
  profile.blocks.prefills_from_stored_values = true;
  profile.blocks.decode_strip.usual_of_l1 = 3;
  profile.blocks.decode_strip.most_few_rows = 4;
  profile.blocks.decode_strip.few_rows_of_l1 = 1.0 / 2;
  profile.blocks.decode_strip.paged_few_rows_of_l1 = 1.0 / 4;
  profile.blocks.decode_strip.paged_of_l1 = 1.0 / 2;
  profile.blocks.decode_strip.quantized_factor = 2;
  profile.prefetch.into_l1 = true;
  profile.prefetch.chunks_between_kernels = 6;
  profile.prefetch.decode_tiles_per_lookup = 4;
  profile.costs = {.evidence = Evidence::kMeasured,
                   .prefill_multiply_add = 0.00945,
                   .prefill_score = 0.173,
                   .decode_multiply_add = 0.00502,
                   .decode_score = 0.47,
                   .masked_score = 0.314,
                   .prefill_element = 0.0751,
                   .decode_byte = 0.0395,
                   .item_row = 8.54,
                   .item_element = 0.33};
  return profile;
}();

constexpr CpuProfile kZen5Avx2 = [] {
  CpuProfile profile = kZen5Avx512;
  profile.name = "Zen 5, AVX2";
  profile.blocks.row_block_of_l2 = 5.0 / 16;
  profile.blocks.decode_strip.usual_of_l1 = 4;
  profile.blocks.decode_strip.few_rows_of_l1 = 1;
  profile.blocks.decode_strip.paged_few_rows_of_l1 = 1;
  profile.blocks.decode_strip.paged_of_l1 = 1;
  profile.costs = {.evidence = Evidence::kMeasured,
                   .prefill_multiply_add = 0.0181,
                   .prefill_score = 0.232,
                   .decode_multiply_add = 0.0182,
                   .decode_score = 0.37,
                   .masked_score = 0.493,
                   .prefill_element = 0.0589,
                   .decode_byte = 0.0255,
                   .item_row = 15.6,
                   .item_element = 0.28};
  return profile;
}();

// A profile for a CPU that has not been timed. It has Zen 3's figures, except for
// the limits on decode rows, and except that arithmetic takes `arithmetic_time` times as long.
constexpr CpuProfile estimate(const char* name, int most_decode_rows, double arithmetic_time) {
  CpuProfile profile = kZen3Avx2;
  profile.name = name;
  profile.blocks.most_decode_rows = most_decode_rows;
  profile.blocks.most_unstaged_decode_rows = most_decode_rows * 3 / 4;
  CostTerms& costs = profile.costs;
  for (double* term : {&costs.prefill_multiply_add, &costs.prefill_score,
                       &costs.decode_multiply_add, &costs.decode_score, &costs.masked_score}) {
    *term *= arithmetic_time;
  }
  profile.blocks.evidence = profile.prefetch.evidence = costs.evidence = Evidence::kEstimated;
  return profile;
}

// The arithmetic times of AVX-512 and NEON follow from their vector lengths. The portable set's
// arithmetic time and `most_decode_rows` come from the `prefill` benchmark and the decode sweep,
// run with SSE2 on Zen 3.
constexpr CpuProfile kAnyAvx2 = estimate("any CPU, AVX2", 16, 1);
constexpr CpuProfile kAnyAvx512 = [] {
  CpuProfile profile = estimate("any CPU, AVX-512", 16, 0.5);
  // On Zen 4, a trial bfloat16 decode kernel was fastest with strips of 32 KiB, prefetched into L2.
  profile.blocks.decode_strip.few_rows_of_l1 = 1;
  profile.blocks.decode_strip.paged_few_rows_of_l1 = 1;
  return profile;
}();
constexpr CpuProfile kAnyNeon = estimate("any CPU, NEON", 8, 2);
constexpr CpuProfile kAnyPortable = estimate("any CPU, portable", 4, 3.6);

// A measured profile, and the CPUID model numbers that it is for.
struct Measured {
  Vendor vendor;
  int family;
  int first_model;
  int last_model;
  VectorUnit unit;
  const CpuProfile& profile;
};

constexpr Measured kMeasured[] = {
    {Vendor::kAmd, 0x19, 0x00, 0x0F, VectorUnit::kAvx2, kZen3Avx2},      // EPYC and Threadripper.
    {Vendor::kAmd, 0x19, 0x20, 0x5F, VectorUnit::kAvx2, kZen3Avx2},      // Ryzen.
    {Vendor::kAmd, 0x1A, 0x00, 0x0F, VectorUnit::kAvx512, kZen5Avx512},  // EPYC and Threadripper.
    {Vendor::kAmd, 0x1A, 0x00, 0x0F, VectorUnit::kAvx2, kZen5Avx2},
};

}  // namespace

const CpuProfile& find_profile(const CpuModel& model, VectorUnit unit) {
  for (const Measured& entry : kMeasured) {
    if (entry.vendor == model.vendor && entry.family == model.family && entry.unit == unit &&
        entry.first_model <= model.model && model.model <= entry.last_model) {
      return entry.profile;
    }
  }
  if (unit == VectorUnit::kAvx2) return kAnyAvx2;
  if (unit == VectorUnit::kAvx512) return kAnyAvx512;
  return unit == VectorUnit::kNeon ? kAnyNeon : kAnyPortable;
}

const CpuProfile& profile_of_this_cpu(VectorUnit unit) {
  static const CpuModel model = cpu_model();
  return find_profile(model, unit);
}

}  // namespace splitcore
