#pragma once

#include "attention/backward/score_tiles.h"

namespace splitcore {

// Cuts the gradient of the bias into patches.
//
// An element of a bias that broadcasts collects from many sequences, heads, queries or keys, which
// the rounds give to different threads. So a later stage recomputes the score gradients for one
// patch at a time, and sums them in float64 in a fixed order. If there are too few patches for the
// workers, each patch's sequences and heads are cut into pieces, whose sums are then added in
// order.
class BiasPatches {
 public:
  // A rectangle of the bias, in one of its sequences and heads.
  struct Patch {
    int64_t outer;
    int64_t head;
    Range rows;
    Range columns;
  };

  // `gradient` is the call's `d_bias`.
  BiasPatches(const BackwardContext& context, const MutableRowArray& gradient, int workers);

  Patch patch(int64_t index) const;
  // Adds up a patch's sums, which are [pieces][rows][columns], and writes its gradient.
  void write(const BackwardContext& context, int64_t index, double* sums) const;
  // The size of one piece's sums.
  int64_t patch_size() const { return rows * columns; }

  MutableRowArray gradient;
  int64_t rows;  // These two are a whole patch's.
  int64_t columns;
  int64_t sequences_each;  // How many of the call's sequences and query heads share a patch.
  int64_t heads_each;
  int64_t count;
  int64_t pieces = 1;  // Of each patch.
};

// Sums the score gradients that fall on a patch.
class BiasSummer {
 public:
  BiasSummer(Arena& arena, const BackwardContext& context, const BiasPatches& patches);

  // Sets `sums`, [rows][columns], to those of one piece of a patch.
  void sum_piece(int64_t index, int64_t piece, double* sums, StopCheck& stop);
  // Sums and writes a patch that has only one piece.
  void write_patch(int64_t index, StopCheck& stop);

 private:
  // The query and the key that fall on a patch's first element.
  struct Origin {
    int64_t query;
    int64_t key;
  };

  void add_head(const BiasPatches::Patch& patch, int32_t sequence, int64_t head, double* sums,
                StopCheck& stop);
  void add_panel(const Panel& panel, const StripKeys& keys, Origin origin, double* sums);

  const BackwardContext& context_;
  const BiasPatches& patches_;
  ScoreTiles tiles_;
  float* by_row_;  // One panel's score gradients, as [rows][kMaxStripKeys].
  double* own_sums_;
};

}  // namespace splitcore
