#pragma once

#include <cstddef>

#include "core/integers.h"
#include "cpu/prefetch_list.h"
#include "cpu/row_reader.h"
#include "cpu/tiling.h"

namespace splitcore {

// Some keys of some neighbouring KV heads, all in the shared prefix or all a sequence's own.
struct TilePlace {
  const KvRows* source = nullptr;
  TokenAddressing addressing;
  Range tokens;  // In the source.
  Range keys;    // In the band.
  Range heads;
};

// As in "bshd", where one token's heads lie side by side.
bool heads_adjoin(const RowArray& array);

// Adds the memory of a tile to the list.
void list_memory(const StoredRows& rows, const TilePlace& place, PrefetchList& list);

// One operand's side of the current tile, one head at a time.
class KeyTile {
 public:
  struct View {
    RowList rows;
    Encoding encoding;
    float* scales = nullptr;  // One for each key, if the rows are codes.
  };

  KeyTile(Arena& arena, const Tiling& tiling, int most_width);

  void locate(const StoredRows& rows, const TilePlace& place);
  void select_head(int64_t head);

  bool is_quantized() const { return reader_.source().scale.has_value(); }
  // Wide panels read such rows in place too. Rows further apart would collide in the cache.
  bool is_dense_float32() const;

  // As they are stored if `in_place` and narrow panels can read them so, and else as float32.
  View view(Range keys, bool in_place);
  // All the head's rows as float32 [keys][pitch].
  float* staged();
  Range keys() const { return keys_; }
  int pitch() const { return pitch_; }

 private:
  const KernelTable& kernels_;
  RowReader reader_;
  int pitch_ = 0;
  float* staged_;
  const std::byte** staged_starts_;

  Range keys_;
  bool readable_in_place_ = false;
  int64_t head_ = 0;
  // Each is made when a panel first asks for it.
  RowList stored_rows_{};
  float* scales_ = nullptr;
  bool is_staged_ = false;
};

}  // namespace splitcore
