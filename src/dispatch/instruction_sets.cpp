// Lists the instruction sets, each with the kernel tables that the operations compile for it.
#include <vector>

#include "attention/kernels/decode_table.h"
#include "inspect/probe_table.h"
#include "rows/kernel_table.h"
#include "runtime/cpu_features.h"
#include "runtime/instruction_set.h"
#include "split/kernels/kernel_table.h"

namespace splitcore {
namespace {

constexpr InstructionSet kPortable{"portable",          VectorUnit::kPortable, &kPortableRows,
                                   &kPortableAttention, &kPortableSplit,       &kPortableProbes};

// The products of an extended set, apart from those in float32: see `AttentionKernels`.
struct Extension {
  const DotKernels* int8 = nullptr;
  const DotKernels* bfloat16 = nullptr;
  const DecodeTable* integer_decode = nullptr;
  const DecodeTable* bfloat16_decode = nullptr;
  const DecodeTable* tabled_decode = nullptr;
};

// Returns a copy of `set` whose attention table also has the extension's products. The new table is
// never freed, because other threads may still be in a call when the process exits.
[[maybe_unused]] InstructionSet extended(InstructionSet set, const char* name,
                                         const Extension& extension) {
  auto* const attention = new AttentionKernels(*set.attention);
  attention->int8 = extension.int8;
  attention->bfloat16 = extension.bfloat16;
  attention->integer_decode = extension.integer_decode;
  attention->bfloat16_decode = extension.bfloat16_decode;
  attention->tabled_decode = extension.tabled_decode;
  set.name = name;
  set.attention = attention;
  return set;
}

#if defined(__x86_64__)
std::vector<InstructionSet> find_sets() {
  constexpr InstructionSet kAvx2{"avx2",          VectorUnit::kAvx2, &kAvx2Rows,
                                 &kAvx2Attention, &kAvx2Split,       &kAvx2Probes};
  constexpr InstructionSet kAvx512{"avx512",          VectorUnit::kAvx512, &kAvx512Rows,
                                   &kAvx512Attention, &kAvx512Split,       &kAvx512Probes};
  constexpr Extension kVnni{.int8 = &kAvx512VnniDots, .integer_decode = &kAvx512VnniDecode};
  constexpr Extension kAmx{&kAmxInt8Dots, &kAmxBFloat16Dots, &kAvx512VnniDecode};
  const CpuFeatures has = cpu_features();
  std::vector<InstructionSet> sets;
  if (has.avx512_vnni) sets.push_back(extended(kAvx512, "avx512-vnni", kVnni));
  if (has.avx512_bf16) {
    // Of the CPUs with BF16, only Intel's Cooper Lake lacks VBMI.
    const Extension bfloat16{&kAvx512VnniDots, &kAvx512BFloat16Dots, &kAvx512VnniDecode,
                             &kAvx512BFloat16Decode,
                             has.avx512_vbmi ? &kAvx512VbmiDecode : nullptr};
    // On Intel the bfloat16 dot product is slower than float32 multiply-adds, so there this set
    // comes after "avx512-vnni". On other CPUs it is the default.
    sets.insert(cpu_model().vendor == Vendor::kIntel ? sets.end() : sets.begin(),
                extended(kAvx512, "avx512-bf16", bfloat16));
  }
  if (has.avx512) sets.push_back(kAvx512);
  if (has.avx2) sets.push_back(kAvx2);
  sets.push_back(kPortable);
  // AMX goes last, and so is never the default, because its kernels have not run on hardware.
  if (has.amx) {
    sets.push_back(extended(kAvx512, "amx", kAmx));
    sets.back().request_permission = request_amx;
  }
  return sets;
}
#elif defined(__aarch64__)
std::vector<InstructionSet> find_sets() {
  constexpr InstructionSet kNeon{"neon",          VectorUnit::kNeon, &kNeonRows,
                                 &kNeonAttention, &kNeonSplit,       &kNeonProbes};
  constexpr Extension kBFloat16{&kNeonInt8Dots, &kNeonBFloat16Dots, nullptr, &kNeonBFloat16Decode};
  const CpuFeatures has = cpu_features();
  std::vector<InstructionSet> sets;
  if (has.neon_bf16) sets.push_back(extended(kNeon, "neon-bf16", kBFloat16));
  if (has.neon_dot) sets.push_back(extended(kNeon, "neon-dot", {.int8 = &kNeonInt8Dots}));
  sets.insert(sets.end(), {kNeon, kPortable});
  return sets;
}
#else
std::vector<InstructionSet> find_sets() { return {kPortable}; }
#endif

}  // namespace

std::span<const InstructionSet> usable_sets() {
  // The list is never destroyed, because other threads may still be in a call when the process
  // exits.
  static const auto& sets = *new std::vector<InstructionSet>(find_sets());
  return sets;
}

}  // namespace splitcore
