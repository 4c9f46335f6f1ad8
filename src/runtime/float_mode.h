#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace splitcore {

// Whether subnormal results may be flushed to zero, which is done only on x86. Attention allows it,
// because vanishing softmax weights would otherwise take the slow microcode path.
enum class Subnormals : bool { kKeep, kMayFlush };

// Sets the thread's floating-point mode while it lives: round to nearest, with no traps. Every task
// runs in this mode, so that a result's bits do not depend on which thread computes it.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(Subnormals subnormals) : saved_(read()) {
    write(subnormals == Subnormals::kKeep ? kMode : kMode | kFlush);
  }
  ~ScopedFloatMode() { write(saved_); }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  using Mode = unsigned;
  static constexpr Mode kMode = _MM_MASK_MASK | _MM_ROUND_NEAREST;
  static constexpr Mode kFlush = _MM_FLUSH_ZERO_ON;
  static Mode read() { return _mm_getcsr(); }
  static void write(Mode mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  using Mode = unsigned long;
  static constexpr Mode kMode = 0;
  static constexpr Mode kFlush = 0;
  static Mode read() {
    Mode mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  using Mode = int;
  static constexpr Mode kMode = 0;
  static constexpr Mode kFlush = 0;
  static Mode read() { return 0; }
  static void write(Mode /*mode*/) {}
#endif

  Mode saved_;
};

}  // namespace splitcore
