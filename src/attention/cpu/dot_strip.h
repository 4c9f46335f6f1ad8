#pragma once

#include "attention/cpu/operand_strip.h"

namespace splitcore {

// The current strip of K and V, packed for the dot-product kernels once for all of a block's
// panels.
class DotStrip {
 public:
  DotStrip(Arena& arena, const Tiling& tiling);

  // Begins a new strip, which is not packed yet.
  void start(const DotKernels& kernels, Range strip) {
    kernels_ = &kernels;
    strip_ = strip;
    is_packed_ = false;
  }

  // The smallest range that holds `keys` and that the kernels can take.
  Range align(Range keys) const;
  // Packs the strip if no earlier call has. A strip that a mask hides is thus never packed.
  // `copies_keys` asks for a copy of K even if the kernels could read it where it is stored.
  void pack(OperandStrip& keys, OperandStrip& values, bool copies_keys);

  const PackedStrip& keys() const { return keys_; }
  const PackedStrip& values() const { return values_; }

 private:
  PackedStrip keys_;
  PackedStrip values_;
  const DotKernels* kernels_ = nullptr;
  Range strip_;
  bool is_packed_ = false;
};

}  // namespace splitcore
