// The attention kernels of one instruction set, as the drivers in attention/cpu call them. Kernels
// never throw or allocate.
//
// A panel is the query rows that one kernel call takes, and a strip is its keys. For each panel and
// strip, a driver calls the kernels in this order: score, the score terms and masks, softmax,
// accumulate. Between the kernels, scores and weights are float32 [key][row].
//
// This header is compiled with each instruction set's flags, so it must not define a function that
// the linker could see: see simd/simd.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "rows/kernel_table.h"

namespace splitcore {

inline constexpr int kMaxPanelRows = 3 * kMaxLanes;
inline constexpr int kMaxStripKeys = 128;
// Kernels take whole groups of keys, so a buffer of scores needs room for this many keys more.
inline constexpr int kScoreSlackKeys = 2 * kMaxLanes;

// What a mask or a bias does to a panel's scores over a strip. kEmpty hides all of them, kFull
// changes none, and kPartial is any other case.
enum class Visibility : uint8_t { kEmpty, kPartial, kFull };

inline constexpr int kPrefetchChunkBytes = 256;

// Memory that a kernel prefetches while it computes: `chunks` chunks of kPrefetchChunkBytes. It
// takes their addresses from two lists in turn, because one core reads a tenth faster from two
// streams than from one (the `decode` benchmark on Zen 3).
struct Lookahead {
  const int64_t* addresses;
  const int64_t* other_addresses;
  int chunks;
  bool into_l1;  // Otherwise they go only as far as L2.
};

// The four structs below have one entry for each row of a panel. If the rows do not fill a vector,
// they repeat until they do: entry i is for row i % rows.

// The running state of the online softmax.
struct alignas(64) PanelSoftmax {
  float max[kMaxPanelRows];
  float sum[kMaxPanelRows];
  // The factor by which the last strip changed the scale of the weights. The accumulator must be
  // multiplied by it.
  float rescale[kMaxPanelRows];
  // Only the rounding softmax sets the next two, which are otherwise 0.
  float residue[kMaxPanelRows];          // What the rounding of the weights took from `sum`.
  float log2_top_weight[kMaxPanelRows];  // For a score of `max`. It lies within 1/2 of 0.
};

// A row sees the strip's keys below `prefix_end`, and those in [begin, end).
struct PanelWindows {
  int32_t prefix_end[kMaxPanelRows];
  int32_t begin[kMaxPanelRows];
  int32_t end[kMaxPanelRows];
  // All rows see the keys in this range, which may be empty. The kernel skips them.
  int32_t common_begin;
  int32_t common_end;
};

// ALiBi's slopes, and the rows' positions counted from the strip's first key.
struct PanelSlopes {
  float slope[kMaxPanelRows];
  float position[kMaxPanelRows];
};

// Which weights dropout zeroes: see dropout.h.
struct PanelDropout {
  uint32_t start[kMaxPanelRows];  // These two are the halves of each row's hash.
  uint32_t salt[kMaxPanelRows];
  uint32_t first_key;  // The position of the strip's first key.
  uint32_t threshold;
};

// Multiplies a panel's queries by `scale` and stores them in the order that a score kernel reads.
// `staged` is float32 [rows][pitch], padded with zeros to a whole vector. For each row, `packed`
// has room for as many floats and two vectors more.
using PackQueries = void (*)(const float* staged, int pitch, int width, float scale, float* packed);

// The kernels for panels of one size, apart from the two matrix products.
//
// Prefill panels have their rows in the vector lanes, and decode panels their columns. Either
// kind's accumulator takes rows * (width rounded up to a vector) floats.
struct PanelKernels {
  int rows;
  // Multiplies each key's scores or weights by its factor. Only decode panels have this.
  void (*scale_keys)(const float* factors, int keys, float* scores);
  // score -= slope * |position - key|
  void (*subtract_distances)(const PanelSlopes& alibi, int keys, float* scores);
  // Sets the scores of the keys that a row does not see to minus infinity.
  void (*hide_outside)(const PanelWindows& windows, int keys, float* scores);
  // Adds `bias`, which is [rows][pitch]. Minus infinity replaces the score, even a NaN.
  void (*add_bias)(const float* bias, int pitch, int keys, float* scores);
  // Updates `state`, and replaces each score by its weight, exp(score - new max). `maxima` has each
  // row's greatest score. If it is null, the kernel finds them in a further pass over the scores.
  void (*softmax)(float* scores, int keys, const float* maxima, PanelSoftmax& state);
  // The same, but each weight is exp(score - new max) * 2^log2_top_weight, rounded to bfloat16.
  void (*rounding_softmax)(float* scores, int keys, const float* maxima, PanelSoftmax& state);
  // Zeroes the weights that dropout drops, and leaves the others unscaled.
  void (*drop_weights)(const PanelDropout& dropout, int keys, float* weights);
  // Multiplies each column of the accumulator by its factor. `factors` is padded to a whole vector.
  // Only decode panels have this.
  void (*scale_columns)(const float* factors, int width, float* accumulator);
  // accumulator = accumulator * rescale + sums * factors, with a factor for each column. Only
  // decode panels have this.
  void (*add_scaled_columns)(const float* sums, const float* factors, int width,
                             const float* rescale, float* accumulator);
  // Copies the accumulator to `staged`, as [rows][pitch].
  void (*unpack_accumulator)(const float* accumulator, int width, float* staged, int pitch);
};

inline constexpr int kDecodePanels = 3;   // They have 1, 2 and 4 rows.
inline constexpr int kPrefillPanels = 3;  // They have 1, 2 and 3 vectors of rows.

// The float32 products of prefill panels of one size. decode_table.h has those of decode panels.
struct PrefillProducts {
  PackQueries pack_queries;
  // scores = queries . keys, or with `add`, scores += queries . keys
  // Unless `maxima` is null, it gets each row's greatest score. That is right only if the keys are
  // a multiple of kMaxLanes, because the scores that pad the last group of keys count too.
  void (*score)(const float* packed, const RowList& keys, const Lookahead& ahead, bool add,
                float* scores, float* maxima);
  // accumulator = accumulator * state.rescale + weights . values
  // The rows must be evenly spaced, and padded to a whole vector.
  void (*accumulate)(const float* weights, const RowList& values, const Lookahead& ahead,
                     const PanelSoftmax& state, float* accumulator);
};

// A strip of K or V, packed for dot-product instructions into 32-bit words of two or four elements.
struct PackedStrip {
  // K is [key][word of columns]. V is [word of keys][column], or else [column][word of keys].
  // Kernels may read both axes up to the next multiple of kMaxLanes, and V's columns one further.
  uint32_t* words;
  float* units;  // For each key of K or column of V, the value that a code of 1 stands for.
  float* mean;   // [width]: K's mean, which was subtracted from every key before it was rounded.
  int keys;
  int width;
  RowList stored{};  // If this is set, K is not packed: see `DotKernels::reads_stored_keys`.
};

struct BackwardProducts;

using PackStrip = void (*)(const RowList& rows, const PackedStrip& packed);

// Replacements for the score and accumulate kernels of prefill panels, which use int8 or bfloat16
// dot-product instructions. Scores and the accumulator keep their layouts.
struct DotKernels {
  struct Panel {
    PackQueries pack_queries;
    // These take `count` keys of the strip, from `first`. `exact` is the same queries, packed by
    // PrefillProducts::pack_queries, and `maxima` is as in PrefillProducts::score.
    void (*score)(const float* packed, const float* exact, const PackedStrip& keys, int first,
                  int count, const Lookahead& ahead, float* scores, float* maxima);
    void (*accumulate)(const float* weights, const PackedStrip& values, int first, int count,
                       const Lookahead& ahead, const PanelSoftmax& state, float* accumulator);
    // Runs the softmax and then `accumulate`, in less time than the two calls take. For bfloat16,
    // it gives the same bits as they do with `rounding_softmax`.
    void (*weigh_and_accumulate)(float* scores, const float* maxima, const PackedStrip& values,
                                 int first, int count, const Lookahead& ahead, PanelSoftmax& state,
                                 float* accumulator);
  };

  // A panel's keys must begin at a multiple of this, and end at one or at the end of the strip.
  int key_multiple;
  // True if `score` can read dense bfloat16 keys where they are stored, if their width is a
  // multiple of 4.
  bool reads_stored_keys;
  // The packers take staged rows as kFloat32Row. They take stored rows that are dense, at least two
  // vectors wide, and a multiple of this wide.
  int stored_width_multiple;
  PackStrip pack_keys[kEncodings];
  PackStrip pack_values[kEncodings];
  Panel prefill[kPrefillPanels];
  // A thread calls these before and after it uses the products. AMX sets up its tiles in them.
  void (*enter)();
  void (*leave)();
  const BackwardProducts* backward;  // Null for int8.
};

// Kernels over arrays of floats. The two that take doubles use exactly `count` elements. The others
// round `count` up to a whole vector.
struct VectorKernels {
  // sums = sums * own + values * weight
  void (*blend)(float* sums, float own, const float* values, float weight, int count);
  // sums = sums * own + float(values * factor) * weight, in float64.
  void (*add_to_doubles)(double* sums, double own, const float* values, float factor, double weight,
                         int count);
  // values = float(sums * factor)
  void (*round_doubles)(const double* sums, double factor, int count, float* values);
  bool (*all_finite)(const float* values, int64_t count);
  // scores = cap * tanh(scores / cap)
  void (*soft_cap)(float cap, int count, float* scores);
};

struct BackwardKernels;
struct DecodeTable;

struct AttentionKernels {
  int lanes;
  PanelKernels decode[kDecodePanels];
  PanelKernels prefill[kPrefillPanels];
  const DecodeTable* float_decode;
  const DecodeTable* integer_decode;   // Null, or the products for codes that are whole numbers.
  const DecodeTable* bfloat16_decode;  // Null, or those for calls that are bfloat16 throughout.
  // Null, or those for 8-bit and 4-bit floats. Their `score` needs bfloat16 queries.
  const DecodeTable* tabled_decode;
  PrefillProducts float_prefill[kPrefillPanels];
  const DotKernels* int8;      // Null, or the kernels for Compute::kInt8.
  const DotKernels* bfloat16;  // Null, or the kernels for calls that are bfloat16 throughout.
  // Classifies rows of a dense mask or a bias. `stride` is the bytes between their elements.
  Visibility (*classify_mask[kEncodings])(const RowList& rows, int64_t stride);
  VectorKernels vectors;
  const BackwardKernels* backward;
};

extern const AttentionKernels kPortableAttention;
extern const AttentionKernels kAvx2Attention;
extern const AttentionKernels kAvx512Attention;
extern const AttentionKernels kNeonAttention;

// The dot-product kernels that instruction-set extensions add to the tables above.
extern const DotKernels kAvx512VnniDots;
extern const DotKernels kAvx512BFloat16Dots;
extern const DotKernels kAmxInt8Dots;
extern const DotKernels kAmxBFloat16Dots;
extern const DotKernels kNeonInt8Dots;
extern const DotKernels kNeonBFloat16Dots;

}  // namespace splitcore
