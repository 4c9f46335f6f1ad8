#pragma once

#include "attention/select/token_mean.h"
#include "attention/select/visible_pairs.h"

namespace splitcore {

// Computes the scores of blocks, scale * mean q . mean k, with attention's prefill kernels. A row
// of blocks takes the place of a query there, and a column that of a key. Each task has its own.
class BlockScores {
 public:
  BlockScores(Arena& arena, const SelectCall& call, const InstructionSet& set,
              const VisiblePairs& visible);

  // The most rows of blocks that `compute` takes: those of the largest panel.
  static int most_rows(const InstructionSet& set) { return kPrefillPanels * set.attention->lanes; }

  // Scores these rows of blocks of one query head, over `columns`. `key_means` has the mean of each
  // column of its KV head, with the call's pitch.
  void compute(int64_t sequence, int64_t head, Range rows, Range columns, const float* key_means);

  // The scores of the row with this index among those last computed, indexed by column.
  const float* row(int64_t index) const { return scores_ + index * scores_pitch_; }

 private:
  const SelectCall& call_;
  const AttentionKernels& kernels_;
  const VisiblePairs& visible_;
  TokenMean mean_;
  int64_t scores_pitch_;
  float* query_means_;  // [row][pitch]
  float* packed_;       // The same, in the order that the score kernel reads.
  float* strip_;        // The scores of one strip of columns, as [column][row].
  float* transposed_;   // The same, as [row][kMaxStripKeys].
  float* scores_;       // [row][scores_pitch_]
};

}  // namespace splitcore
