// Defines one RunWrappers function, named by the macro WRAPPERS. CMake compiles this file once for
// each instruction set, and once for each vector length of the software model.
#include "simd/wrappers.h"

#include "simd/simd.h"

namespace splitcore::test {
namespace {

template <auto kAddDots>
IntVec plus_dots(IntVec sums, BitsVec a, BitsVec b) {
  kAddDots(sums, a, b);
  return sums;
}

}  // namespace

void WRAPPERS(const WrapperInputs& inputs, Record* record) {
  const auto put = [record](const char* name, auto result) {
    record(name, &result, sizeof result);
  };
  const auto* const bytes = reinterpret_cast<const std::byte*>(inputs.bits);
  const auto a = load_as<BitsVec>(inputs.bits);
  [[maybe_unused]] const auto b = load_as<BitsVec>(inputs.bits + kLanes);
  const Vec x = load(inputs.any_floats);
  const Vec y = load(inputs.any_floats + kLanes);
  Vec exact[kLanes];
  for (int i = 0; i < kLanes; ++i) exact[i] = load(inputs.exact_floats + i * kLanes);
  // Replaces NaNs by a number, because instruction sets give them different payloads.
  const auto plain = [](Vec value) { return magnitude(value) <= kInfinity ? value : splat(-1.5F); };

  put("multiply_add", multiply_add(exact[0], exact[1], exact[2]));
  Vec sum = exact[3];
  add_product(sum, exact[0], exact[1]);
  put("add_product", sum);
  put("maximum", maximum(x, y));
  put("any", any(a < UINT32_MAX / kLanes));
  put("swap_lanes<1>", swap_lanes<1>(x));
  put("swap_lanes<2>", swap_lanes<2>(x));
  put("swap_lanes of halves", swap_lanes<kLanes / 2>(x));
  put("permute", permute(x, __builtin_bit_cast(IntVec, a % kLanes)));
  put("look_up", look_up(reinterpret_cast<const float(&)[8]>(inputs.any_floats), a));
  put("sum_each", sum_each(exact) + 0.0F);
  put("sum_each<2>", sum_each<2>(exact) + 0.0F);
  put("sum_each<4>", sum_each<4>(exact) + 0.0F);
  put("load_bits8", load_bits8(bytes));
  put("load_int8", load_int8(bytes));
  put("load_int8_as_16", load_int8_as_16(bytes));
  put("load_two_int8_as_16", load_two_int8_as_16(bytes));
  put("load_bfloat16", load_bfloat16(bytes));
  put("from_float16", plain(from_float16(load_as<Bits16Vec>(bytes))));
  alignas(64) std::byte stored[2 * sizeof(Vec)] = {};
  store_bits8(stored, a);
  record("store_bits8", stored, sizeof stored);
  store_float16(stored, plain(x));
  record("store_float16", stored, sizeof stored);
  transpose(exact);
  record("transpose", exact, sizeof exact);
  put("shuffle_bytes",
      shuffle_bytes(load_as<SixteenBytes>(bytes), load_as<SixteenBytes>(bytes + 16) & 15));

  [[maybe_unused]] const auto c = load_as<IntVec>(inputs.bits + 2 * kLanes);
#if defined(MODEL) || defined(__AVX2__)
  put("load_four_times", load_four_times(bytes));
  put("look_up_bytes", look_up_bytes(load_as<SixteenBytes>(bytes), b & 0x0F0F0F0F));
  put("int16_dots", int16_dots(a, b));
  put("round_to_int32", round_to_int32(x));
  put("round_to_int16", round_to_int16(x, y));
  stream(stored, a);
  fence_streams();
  record("stream", stored, sizeof a);
  put("add_int16_dots", plus_dots<add_int16_dots>(c, a, b));
#ifdef __AVX512VNNI__
  put("mixed byte dots", plus_dots<add_mixed_byte_dots>(c, a, b));
#else
  put("saturating byte dots", plus_dots<add_mixed_byte_dots>(c, a, b));
#endif
#endif
#if defined(MODEL) || defined(__AVX512F__)
  put("fraction_of", plain(fraction_of(x)) + 0.0F);
  put("times_power_of_two", plain(times_power_of_two(magnitude(exact[0]) + 1, x)));
#endif
#if (defined(MODEL) && SPLITCORE_LANES == 16) || defined(__AVX512F__)
  put("load_two_bits8_as_16", load_two_bits8_as_16(bytes));
  put("look_up_32_words", look_up_32_words(load_as<TwoBits16Vec>(&a), load_as<TwoBits16Vec>(&b)));
#endif
#if (defined(MODEL) && SPLITCORE_LANES == 16) || defined(__AVX512VBMI__)
  put("look_up_128_bytes", look_up_128_bytes(a, load_as<BitsVec>(&c), b));
#endif
#ifdef MODEL
  put("mixed byte dots", plus_dots<add_dots<int8_t, uint8_t>>(c, a, b));
#endif
#if defined(MODEL) || defined(__ARM_FEATURE_DOTPROD)
  put("add_signed_byte_dots", plus_dots<add_signed_byte_dots>(c, a, b));
  put("add_unsigned_byte_dots", plus_dots<add_unsigned_byte_dots>(c, a, b));
#endif
#if defined(MODEL) || defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  add_bfloat16_dots(sum, load_as<BitsVec>(inputs.exact_bfloat16_pairs),
                    load_as<BitsVec>(inputs.exact_bfloat16_pairs + kLanes));
  put("add_bfloat16_dots", sum + 0.0F);
#endif
#if defined(MODEL) || defined(__AMX_INT8__) || defined(__AMXINT8__)
  // Multiplies twice, to check that the second product is added to the first.
  const auto put_tiles = [&](const char* name, const uint32_t* words, auto add) {
    uint32_t sums[16][24] = {};
    load_tile<6>(words, 64);
    load_tile<3>(words + 256, 128);
    zero_tile<1>();
    add();
    add();
    store_tile<1>(sums, sizeof sums[0]);
    record(name, sums, sizeof sums);
  };
  configure_tiles();
  put_tiles("signed byte tiles", inputs.bits, [] { add_byte_tiles<1, 6, 3, true>(); });
  put_tiles("mixed byte tiles", inputs.bits, [] { add_byte_tiles<1, 6, 3, false>(); });
  put_tiles("bfloat16 tiles", inputs.exact_bfloat16_pairs, [] { add_bfloat16_tiles<1, 6, 3>(); });
  release_tiles();
#endif
}

}  // namespace splitcore::test
