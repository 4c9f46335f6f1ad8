// The kernels of AVX-512 and its extensions, compiled for a software model of their instructions
// (tests/simd/model.h), so that they can be tested on a CPU that lacks them.
#define SPLITCORE_SIMD "simd/model.h"
#define SPLITCORE_LANES 16
#define SPLITCORE_REGISTERS 32
// Nothing here is timed, and unrolled 16-lane code takes minutes to compile under the sanitizers.
#define SPLITCORE_COMPACT
#include "attention/kernels/decode/tabled_products.h"
#include "attention/kernels/dot_product/tile_product.h"
#include "attention/kernels/x86_table.h"
#include "rows/kernels/make_table.h"
#include "split/kernels/stream_split.h"
#include "support/each_set.h"

namespace splitcore::test {
namespace {

constexpr RowKernels kRows = make_row_kernels();
constexpr SplitKernels kSplit = make_x86_split_kernels();
constexpr AttentionKernels kBase = make_x86_attention_kernels();
constexpr DotKernels kVnni = make_mixed_int8<add_dots<int8_t, uint8_t>>();
constexpr DotKernels kBFloat16 = make_bfloat16<add_bfloat16_dots>();
constexpr DotKernels kAmxInt8 = make_tile_int8();
constexpr DotKernels kAmxBFloat16 = make_tile_bfloat16();
constexpr DecodeTable kBFloat16Decode = make_bfloat16_decode<add_bfloat16_dots>();
constexpr DecodeTable kTabledDecode = make_tabled_decode<add_bfloat16_dots>();

constexpr AttentionKernels with_dots(const DotKernels& int8, const DotKernels& bfloat16,
                                     const DecodeTable* bfloat16_decode = nullptr,
                                     const DecodeTable* tabled_decode = nullptr) {
  AttentionKernels kernels = kBase;
  kernels.int8 = &int8;
  kernels.bfloat16 = &bfloat16;
  kernels.bfloat16_decode = bfloat16_decode;
  kernels.tabled_decode = tabled_decode;
  return kernels;
}

constexpr AttentionKernels kWithBFloat16 =
    with_dots(kVnni, kBFloat16, &kBFloat16Decode, &kTabledDecode);
constexpr AttentionKernels kWithAmx = with_dots(kAmxInt8, kAmxBFloat16);

constexpr InstructionSet model_set(const char* name, const AttentionKernels& attention) {
  return {name, VectorUnit::kAvx512, &kRows, &attention, &kSplit, /*probes=*/nullptr};
}

}  // namespace

std::span<const InstructionSet> modelled_sets() {
  static constexpr InstructionSet kSets[] = {model_set("model-avx512", kBase),
                                             model_set("model-avx512-bf16", kWithBFloat16),
                                             model_set("model-amx", kWithAmx)};
  return kSets;
}

}  // namespace splitcore::test
