#include "kernels/dispatch.h"

#include <atomic>
#include <cstdlib>
#include <string>
#include <vector>

#include "core/check.h"
#include "runtime/cpu_features.h"

namespace splitcore {
namespace {

std::atomic<const KernelTable*> chosen = nullptr;

constexpr const char* kAmx = "amx";

std::vector<KernelTable> find_tables() {
  [[maybe_unused]] const CpuFeatures has = cpu_features();
  std::vector<KernelTable> tables;
#if defined(__x86_64__)
  const KernelTable& base = kAvx512Kernels;
  if (has.avx512_vnni) tables.push_back(extended(base, "avx512-vnni", kAvx512VnniKernels));
  if (has.avx512_bf16) {
    // Intel's bfloat16 dot product is slower than its float32 multiply-add.
    tables.insert(has.is_intel ? tables.end() : tables.begin(),
                  extended(base, "avx512-bf16", kAvx512VnniKernels, &kAvx512BFloat16Kernels));
  }
  if (has.avx512) tables.push_back(base);
  if (has.avx2) tables.push_back(kAvx2Kernels);
  tables.push_back(kPortableKernels);
  // Last, so never the default: it has not run on hardware.
  if (has.amx) tables.push_back(extended(base, kAmx, kAmxInt8Kernels, &kAmxBFloat16Kernels));
#elif defined(__aarch64__)
  const KernelTable& base = kNeonKernels;
  if (has.neon_bf16) {
    tables.push_back(extended(base, "neon-bf16", kNeonDotKernels, &kNeonBFloat16Kernels));
  }
  if (has.neon_dot) tables.push_back(extended(base, "neon-dot", kNeonDotKernels));
  tables.insert(tables.end(), {base, kPortableKernels});
#else
  tables.push_back(kPortableKernels);
#endif
  return tables;
}

const KernelTable* find_usable(std::string_view argument, std::string_view name) {
  std::string names;
  for (const KernelTable& table : usable_kernels()) {
    if (name == table.name) {
      if (name == kAmx && !request_amx()) fail(argument, " is 'amx', which the system refused");
      return &table;
    }
    names.append(names.empty() ? "" : ", ").append(table.name);
  }
  fail(argument, " is '", name, "'; expected one that this CPU runs: ", names);
}

}  // namespace

std::span<const KernelTable> usable_kernels() {
  // Never destroyed, since other threads may still be in a call when the process exits.
  static const auto& tables = *new std::vector<KernelTable>(find_tables());
  return tables;
}

const KernelTable& active_kernels() {
  if (chosen == nullptr) {
    const char* forced = std::getenv("SPLITCORE_ISA");
    const bool is_forced = forced != nullptr && *forced != '\0';
    chosen = is_forced ? find_usable("SPLITCORE_ISA", forced) : &usable_kernels().front();
  }
  return *chosen;
}

void use_kernels(std::string_view name) { chosen = find_usable("the instruction set", name); }

void use_kernels(const KernelTable& table) { chosen = &table; }

}  // namespace splitcore
