#include "runtime/cpu_features.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace splitcore {

bool cpu_has_avx2() {
#ifdef __x86_64__
  // clang 14's __builtin_cpu_supports does not know F16C.
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  __builtin_cpu_init();
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

}  // namespace splitcore
