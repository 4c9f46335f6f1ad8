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

const KernelTable* find_usable(std::string_view argument, std::string_view name) {
  std::string names;
  for (const KernelTable* table : usable_kernels()) {
    if (name == table->name) return table;
    names.append(names.empty() ? "" : ", ").append(table->name);
  }
  fail(argument, " is '", name, "'; expected one that this CPU runs: ", names);
}

}  // namespace

std::span<const KernelTable* const> usable_kernels() {
  static const std::vector<const KernelTable*> tables = [] {
    std::vector<const KernelTable*> usable;
#ifdef __x86_64__
    if (cpu_has_avx2()) usable.push_back(&kAvx2Kernels);
#endif
    usable.push_back(&kPortableKernels);
    return usable;
  }();
  return tables;
}

const KernelTable& active_kernels() {
  if (chosen == nullptr) {
    const char* forced = std::getenv("SPLITCORE_ISA");
    const bool is_forced = forced != nullptr && *forced != '\0';
    chosen = is_forced ? find_usable("SPLITCORE_ISA", forced) : usable_kernels().front();
  }
  return *chosen;
}

void use_kernels(std::string_view name) { chosen = find_usable("the instruction set", name); }

}  // namespace splitcore
