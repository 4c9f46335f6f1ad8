// Compares the functions of src/simd with the software model, bit for bit, on each instruction set
// that this CPU has.
#include "simd/wrappers.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <map>

#include "runtime/cpu_features.h"
#include "support/random.h"

namespace splitcore::test {

RunWrappers model4, model8, model16;
RunWrappers avx2, avx512, avx512_vnni, avx512_bf16, avx512_vbmi, amx, neon, neon_dot, neon_bf16;

namespace {

using Results = std::map<std::string, std::vector<uint8_t>>;

Results results_of(RunWrappers* run, const WrapperInputs& inputs) {
  static Results results;
  run(inputs, [](const char* name, const void* result, size_t bytes) {
    const auto* const first = static_cast<const uint8_t*>(result);
    results[name].assign(first, first + bytes);
  });
  return std::exchange(results, {});
}

WrapperInputs draw_inputs(int seed) {
  Random random(seed);
  const auto quarters = [&] { return static_cast<float>(random.between(-40, 40)) / 4; };
  WrapperInputs inputs{};
  for (int i = 0; i < WrapperInputs::kWords; ++i) {
    inputs.bits[i] = random.between(0, UINT32_MAX);
    const float sized = std::ldexp(static_cast<float>(random.between(-9999, 9999)),
                                   static_cast<int>(random.between(-40, 20)));
    inputs.any_floats[i] = random.pick({sized, sized, sized, quarters(), -INFINITY, NAN});
    inputs.exact_floats[i] = quarters();
    inputs.exact_bfloat16_pairs[i] =
        std::bit_cast<uint32_t>(quarters()) | std::bit_cast<uint32_t>(quarters()) >> 16;
  }
  return inputs;
}

struct Set {
  const char* name;
  RunWrappers* real;
  RunWrappers* model;
  bool usable;
};

std::vector<Set> all_sets() {
  [[maybe_unused]] const CpuFeatures has = cpu_features();
  return {
#if defined(__x86_64__)
    {"avx2", avx2, model8, has.avx2}, {"avx512", avx512, model16, has.avx512},
        {"avx512_vnni", avx512_vnni, model16, has.avx512_vnni},
        {"avx512_bf16", avx512_bf16, model16, has.avx512_bf16},
        {"avx512_vbmi", avx512_vbmi, model16, has.avx512_bf16 && has.avx512_vbmi},
        {"amx", amx, model16, has.amx && request_amx()},
#elif defined(__aarch64__)
    {"neon", neon, model4, true}, {"neon_dot", neon_dot, model4, has.neon_dot},
        {"neon_bf16", neon_bf16, model4, has.neon_bf16},
#endif
  };
}

void PrintTo(const Set& set, std::ostream* out) { *out << set.name; }  // NOLINT(*-naming)

using Wrappers = testing::TestWithParam<Set>;

TEST_P(Wrappers, MatchTheModel) {
  const Set& set = GetParam();
  if (!set.usable) GTEST_SKIP() << "this CPU lacks " << set.name;
  for (int seed = 0; seed < 200; ++seed) {
    const WrapperInputs inputs = draw_inputs(seed);
    const Results expected = results_of(set.model, inputs);
    const Results results = results_of(set.real, inputs);
    ASSERT_FALSE(results.empty());
    for (const auto& [name, bytes] : results) {
      ASSERT_EQ(bytes, expected.at(name)) << name << ", seed " << seed;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Native, Wrappers, testing::ValuesIn(all_sets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace splitcore::test
