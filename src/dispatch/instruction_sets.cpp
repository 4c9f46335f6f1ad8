// Lists the instruction sets, each with the kernel tables that the operations compile for it.
#include <vector>

#include "attention/kernels/kernel_table.h"
#include "inspect/probe_table.h"
#include "rows/kernel_table.h"
#include "runtime/cpu_features.h"
#include "runtime/instruction_set.h"
#include "split/kernels/kernel_table.h"

namespace splitcore {
namespace {

constexpr InstructionSet kPortable{"portable",          VectorUnit::kPortable, &kPortableRows,
                                   &kPortableAttention, &kPortableSplit,       &kPortableProbes};

// Returns a copy of a base set whose attention table also has an extension's dot-product kernels.
// The new table is never freed, because other threads may still be in a call when the process
// exits.
[[maybe_unused]] InstructionSet extended(InstructionSet set, const char* name,
                                         const DotKernels& int8,
                                         const DotKernels* bfloat16 = nullptr) {
  auto* const attention = new AttentionKernels(*set.attention);
  attention->int8 = &int8;
  attention->bfloat16 = bfloat16;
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
  const CpuFeatures has = cpu_features();
  std::vector<InstructionSet> sets;
  if (has.avx512_vnni) sets.push_back(extended(kAvx512, "avx512-vnni", kAvx512VnniDots));
  if (has.avx512_bf16) {
    // On Intel the bfloat16 dot product is slower than float32 multiply-adds, so there this set
    // comes after "avx512-vnni". On other CPUs it is the default.
    sets.insert(cpu_model().vendor == Vendor::kIntel ? sets.end() : sets.begin(),
                extended(kAvx512, "avx512-bf16", kAvx512VnniDots, &kAvx512BFloat16Dots));
  }
  if (has.avx512) sets.push_back(kAvx512);
  if (has.avx2) sets.push_back(kAvx2);
  sets.push_back(kPortable);
  // AMX goes last, and so is never the default, because its kernels have not run on hardware.
  if (has.amx) {
    sets.push_back(extended(kAvx512, "amx", kAmxInt8Dots, &kAmxBFloat16Dots));
    sets.back().request_permission = request_amx;
  }
  return sets;
}
#elif defined(__aarch64__)
std::vector<InstructionSet> find_sets() {
  constexpr InstructionSet kNeon{"neon",          VectorUnit::kNeon, &kNeonRows,
                                 &kNeonAttention, &kNeonSplit,       &kNeonProbes};
  const CpuFeatures has = cpu_features();
  std::vector<InstructionSet> sets;
  if (has.neon_bf16) {
    sets.push_back(extended(kNeon, "neon-bf16", kNeonInt8Dots, &kNeonBFloat16Dots));
  }
  if (has.neon_dot) sets.push_back(extended(kNeon, "neon-dot", kNeonInt8Dots));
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
