#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace splitcore {

// Gives every thread the same arithmetic, so that bits do not depend on who runs an item. On x86
// it also flushes subnormal results to zero: vanishing softmax weights would otherwise take the
// slow microcode path.
class ScopedFloatMode {
 public:
  ScopedFloatMode() : saved_(read()) { write(kMode); }
  ~ScopedFloatMode() { write(saved_); }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  using Mode = unsigned;
  static constexpr Mode kMode = _MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON;
  static Mode read() { return _mm_getcsr(); }
  static void write(Mode mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  using Mode = unsigned long;
  static constexpr Mode kMode = 0;
  static Mode read() {
    Mode mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  using Mode = int;
  static constexpr Mode kMode = 0;
  static Mode read() { return 0; }
  static void write(Mode /*mode*/) {}
#endif

  Mode saved_;
};

}  // namespace splitcore
