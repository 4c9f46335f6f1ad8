// Turns dot products into scores, by applying the scale, the cap, ALiBi, the masks and the bias.
#pragma once

#include "attention/cuda/kernels/row_block.h"

namespace splitcore::cuda {

// The scores of a tile that one thread holds, laid out as a tensor core returns them. The thread's
// rows are `kRowStride` apart, and it has two neighbouring keys out of every eight.
template <int kRows, int kKeys, int kRowStride>
class ThreadScores {
 public:
  float at[kRows][kKeys] = {};

  // `first_key` counts from the start of the tile.
  SPLITCORE_DEVICE ThreadScores(const BlockRow* first_row, int first_key)
      : first_row_(first_row), first_key_(first_key) {}

  // The key of `at[row][column]`, counted from the thread's first key.
  SPLITCORE_DEVICE static constexpr int key_at(int column) { return column / 2 * 8 + column % 2; }

  // Turns the dot products in `at` into scores, with minus infinity for hidden keys. Pass false for
  // `is_masked` only if the tile has no hidden key and the call has no bias.
  SPLITCORE_DEVICE void apply_terms(const AttentionJob& job, const BlockKeys& keys, KeyTile tile,
                                    bool is_masked) {
    if (job.scale != 1) for_all([&](float& score) { score *= job.scale; });
    if (job.softcap != 0) {
      const float per_cap = 1 / job.softcap;
      for_all([&](float& score) { score = job.softcap * tanhf(score * per_cap); });
    }
    if (job.alibi_slopes.data != nullptr) subtract_distances(tile);
    if (!is_masked) return;
    // The band comes first, because it hides every key and row that is out of range. Each score
    // that is still visible has an entry in each dense mask, so the reads below stay in bounds.
    hide_outside_band(tile);
    if (job.tree.data != nullptr) hide_outside_tree(job.tree, tile);
    const int64_t column = job.mask_index.column(tile.begin, keys.kv_start) + first_key_;
    if (job.keep.data != nullptr) hide_outside_keep(job.keep, column);
    if (!keys.kept.is_one_row()) hide_outside_blocks(tile, job.blocks.size.keys, column);
    if (job.bias.data == nullptr) return;
    switch (job.bias.dtype) {
      case DType::kFloat16:
        return add_bias<DType::kFloat16>(job.bias, column);
      case DType::kBFloat16:
        return add_bias<DType::kBFloat16>(job.bias, column);
      case DType::kFloat64:
        return add_bias<DType::kFloat64>(job.bias, column);
      default:
        return add_bias<DType::kFloat32>(job.bias, column);
    }
  }

 private:
  // Visits every score. `start(row)` is called once for each row, and returns the function to call
  // with each (key, score) of that row. Keys are counted from the thread's first.
  template <class Start>
  SPLITCORE_DEVICE void for_rows(const Start& start) {
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto visit = start(first_row_[row * kRowStride]);
      SPLITCORE_UNROLL
      for (int column = 0; column < kKeys; ++column) visit(key_at(column), at[row][column]);
    }
  }

  template <class Visit>
  SPLITCORE_DEVICE void for_all(const Visit& visit) {
    for_rows(
        [&](const BlockRow& /*row*/) { return [&](int /*key*/, float& score) { visit(score); }; });
  }

  // Returns `key` relative to the thread's first key. A key outside the tile is first clamped to
  // the tile's edge, so the result is small and still compares correctly with the tile's keys.
  SPLITCORE_DEVICE int place_of(int32_t key, KeyTile tile) const {
    return smaller(larger(key, tile.begin), tile.end) - tile.begin - first_key_;
  }

  SPLITCORE_DEVICE void subtract_distances(KeyTile tile) {
    for_rows([&](const BlockRow& row) {
      const auto position = static_cast<float>(row.position - tile.begin - first_key_);
      return [position, slope = row.slope](int key, float& score) {
        score = fmaf(-slope, fabsf(position - static_cast<float>(key)), score);
      };
    });
  }

  SPLITCORE_DEVICE void hide_outside_band(KeyTile tile) {
    for_rows([&](const BlockRow& row) {
      const int prefix_end = place_of(row.prefix_end, tile);
      const int begin = place_of(row.window_begin, tile);
      const int end = place_of(row.window_end, tile);
      return [=](int key, float& score) {
        if (key >= prefix_end && (key < begin || key >= end)) score = kMinusInfinity;
      };
    });
  }

  SPLITCORE_DEVICE void hide_outside_tree(const RowArray& tree, KeyTile tile) {
    for_rows([&](const BlockRow& row) {
      const int first_ruled = place_of(row.tree_begin, tile);
      const int64_t column = int64_t{tile.begin} + first_key_ - row.tree_begin;
      return [=, &tree, shown = row.tree](int key, float& score) {
        if (key < first_ruled || score == kMinusInfinity) return;
        if (load<uint8_t>(shown + (column + key) * tree.element_stride_bytes) == 0) {
          score = kMinusInfinity;
        }
      };
    });
  }

  SPLITCORE_DEVICE void hide_outside_keep(const RowArray& keep, int64_t column) {
    for_rows([&](const BlockRow& row) {
      return [=, &keep, shown = row.keep](int key, float& score) {
        if (score == kMinusInfinity) return;
        if (load<uint8_t>(shown + (column + key) * keep.element_stride_bytes) == 0) {
          score = kMinusInfinity;
        }
      };
    });
  }

  // Returns a bit for each of the thread's keys of the tile, set if the row's blocks keep that key.
  // `column` is the first key's place on the mask's key axis.
  SPLITCORE_DEVICE uint32_t kept_keys_of(const BlockRow& row, KeyTile tile, int64_t block_keys,
                                         int64_t column) const {
    static_assert(kKeys <= 32);
    constexpr int kWordBits = KeptKeys::kWordBits;
    uint32_t kept = 0;
    SPLITCORE_UNROLL_BY(1)
    for (int index = 0; row.is_used() && index < kKeys; ++index) {
      if (first_key_ + key_at(index) >= tile.size()) break;
      const int64_t block = (column + key_at(index)) / block_keys;
      const uint64_t bits = load<uint64_t>(row.block_bits + block / kWordBits) >> block % kWordBits;
      kept |= static_cast<uint32_t>(bits & 1) << index;
    }
    return kept;
  }

  SPLITCORE_DEVICE void hide_outside_blocks(KeyTile tile, int64_t block_keys, int64_t column) {
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const uint32_t kept = kept_keys_of(first_row_[row * kRowStride], tile, block_keys, column);
      SPLITCORE_UNROLL
      for (int index = 0; index < kKeys; ++index) {
        if ((kept >> index & 1) == 0) at[row][index] = kMinusInfinity;
      }
    }
  }

  template <DType kDType>
  SPLITCORE_DEVICE void add_bias(const RowArray& bias, int64_t column) {
    for_rows([&](const BlockRow& row) {
      return [=, &bias, terms = row.bias](int key, float& score) {
        if (score == kMinusInfinity) return;
        const float term = read_as<kDType>(terms + (column + key) * bias.element_stride_bytes);
        score = term == kMinusInfinity ? term : score + term;
      };
    });
  }

  const BlockRow* first_row_;
  int first_key_;
};

// True if a tile may have hidden keys. If it has fewer than `kKeys` keys, the missing ones count as
// hidden.
template <int kKeys>
SPLITCORE_DEVICE bool is_masked(const BlockKeys& keys, KeyTile tile) {
  const Range own{tile.begin, tile.end};
  return tile.size() < kKeys || !keys.unmasked.contains(own) ||
         !(keys.kept.is_one_row() || keys.kept.all_keep(own));
}

// The weight exp((score - max) * score_unit). Subtracting before multiplying keeps huge scores from
// overflowing.
SPLITCORE_DEVICE float weight_of(const AttentionJob& job, float score, float max) {
  constexpr float kLog2E = 1.44269504F;
  return quick_exp2((score - (max == kMinusInfinity ? 0 : max)) * (job.score_unit * kLog2E));
}

}  // namespace splitcore::cuda
