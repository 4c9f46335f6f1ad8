#pragma once

#include <cstddef>

#include "core/integers.h"
#include "core/row_array.h"
#include "cpu/prefetch_list.h"
#include "cpu/tiling.h"
#include "runtime/arena.h"

namespace splitcore {

// Some keys of some neighbouring KV heads of one sequence.
struct TilePlace {
  int64_t sequence = 0;
  int64_t first_slot = 0;  // That of the sequence's key 0.
  Range heads;
  Range keys;
};

// Adds the memory of a tile to the list.
void list_memory(const RowArray& array, const TilePlace& place, PrefetchList& list);

// K's or V's side of the current tile: where its rows lie, and one head's float32 copy of them if
// a kernel needs one.
class KeyTile {
 public:
  struct View {
    RowList rows;
    Encoding encoding;
  };

  KeyTile(Arena& arena, const Tiling& tiling, int width);

  void locate(const RowArray& array, const TilePlace& place);
  void select_head(int64_t head);

  // The head's rows: as they are stored if `in_place` and the kernels can read them so.
  View view(Range keys, bool in_place);
  // All the head's rows as float32 [keys][pitch].
  float* staged();
  Range keys() const { return keys_; }
  int pitch() const { return pitch_; }

 private:
  const KernelTable& kernels_;
  int width_;
  int pitch_;
  const RowArray* array_ = nullptr;
  Range keys_;
  const std::byte** starts_;  // Of head 0.
  int64_t head_offset_bytes_ = 0;
  float* staged_;
  const std::byte** staged_starts_;
  bool is_staged_ = false;
};

}  // namespace splitcore
