// Loads and stores of up to 16 bytes, each of which compiles to one instruction.
#pragma once

#include <cstdint>

#include "runtime/cuda/ptx.h"

namespace splitcore::cuda {

template <class Word, int kCount>
struct alignas(sizeof(Word) * kCount) Vector {
  Word at[kCount];
};
using Chunk = Vector<uint32_t, 4>;
using Quad = Vector<float, 4>;

template <class Value>
SPLITCORE_DEVICE Value load(const void* from) {
  return *static_cast<const Value*>(from);
}

template <class Value>
SPLITCORE_DEVICE void store(void* to, const Value& value) {
  *static_cast<Value*>(to) = value;
}

}  // namespace splitcore::cuda
