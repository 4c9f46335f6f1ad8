#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

#include "splitcore/mask.h"

namespace splitcore::test {

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  int64_t between(int64_t lowest, int64_t highest) {
    return std::uniform_int_distribution<int64_t>(lowest, highest)(engine_);
  }
  bool one_in(int chances) { return between(1, chances) == 1; }
  float normal() { return std::normal_distribution<float>()(engine_); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  // A random mask without tensors. Its window sizes, offset and prefix are at most `reach` keys,
  // unless an edge is unbounded.
  Mask mask(int64_t reach) {
    Mask mask{.align = one_in(2) ? Align::kTopLeft : Align::kBottomRight};
    if (one_in(2)) mask.left = between(-reach / 8, reach);
    if (one_in(2)) mask.right = between(-reach / 8, reach / 4);
    if (one_in(3)) mask.offset = between(-reach / 2, reach / 2);
    if (one_in(3)) mask.prefix = between(0, reach / 2);
    return mask;
  }

 private:
  std::mt19937_64 engine_;
};

// Whether a query sees a key, straight from the definition in `Mask`. Each of the mask's fields
// must be a single value, and its tensors are ignored.
inline bool sees(const Mask& mask, int64_t queries, int64_t keys, int64_t query, int64_t key) {
  const int64_t left = std::get<int64_t>(mask.left);
  const int64_t right = std::get<int64_t>(mask.right);
  const int64_t position = query + std::get<int64_t>(mask.offset) +
                           (mask.align == Align::kBottomRight ? keys - queries : 0);
  return key < std::get<int64_t>(mask.prefix) ||
         ((left == Mask::kUnbounded || position - left <= key) &&
          (right == Mask::kUnbounded || key <= position + right));
}

}  // namespace splitcore::test
