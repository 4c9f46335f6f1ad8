#pragma once

#include <cstddef>

#include "core/integers.h"
#include "core/row_array.h"
#include "cpu/tiling.h"
#include "runtime/arena.h"

namespace splitcore {

// K's or V's side of the current tile: where its rows lie, and their float32 copy if a kernel
// needs one. It also knows the next tile's rows, for prefetching.
class KeyTile {
 public:
  struct View {
    RowList rows;
    Encoding encoding;
  };

  KeyTile(Arena& arena, const Tiling& tiling, int width);

  // Finds the rows of the tile after the current one. Empty `keys` mean that there is none.
  void look_ahead(const RowArray& array, int64_t batch_index, int64_t head, int64_t first_slot,
                  Range keys);
  // Makes that tile the current one.
  void advance();

  // Rows of the current tile: as they are stored if `in_place` and the kernels can read them so.
  View view(Range keys, bool in_place);
  // The whole current tile as float32 [keys][pitch].
  float* staged();
  Range keys() const { return current_.keys; }
  int pitch() const { return pitch_; }

  // Piece `index` of the next tile's rows.
  Lookahead ahead(int pieces, int index) const;

 private:
  struct Located {
    const RowArray* array = nullptr;
    Range keys;
    const std::byte** starts = nullptr;
  };

  const KernelTable& kernels_;
  int width_;
  int pitch_;
  Located current_;
  Located next_;
  float* staged_;
  const std::byte** staged_starts_;
  bool is_staged_ = false;
};

}  // namespace splitcore
