#pragma once

#include <cstdint>
#include <optional>

#include "core/row_array.h"
#include "geometry/band.h"
#include "splitcore/attention.h"

namespace splitcore {

// The tokens of each sequence that are in use, on the query side or the key side.
struct TokenSpans {
  Lengths lens;
  int64_t capacity = 0;

  int64_t length(int64_t sequence) const { return lens ? (*lens)[sequence] : capacity; }
};

// A call that has passed every check. It borrows all of its memory.
struct AttentionCall {
  RowArray q;
  RowArray k;
  RowArray v;
  MutableRowArray out;
  std::optional<MutableRowArray> lse;

  int64_t batch = 0;
  int64_t group = 1;
  bool packed = false;
  TokenSpans queries;
  TokenSpans keys;

  const Mask* mask = nullptr;
  float scale = 1;
  // Rows are queries and elements are keys.
  std::optional<RowArray> bias;
  std::optional<RowArray> keep;

  Band band(int64_t sequence) const {
    return {*mask, sequence, queries.length(sequence), keys.length(sequence)};
  }
};

}  // namespace splitcore
