// What one instruction set offers to the drivers. Kernels never throw or allocate.
//
// This header is compiled with each instruction set's flags, so it holds data and no functions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/split_kernels.h"

namespace splitcore {

inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPanelRows = 3 * kMaxLanes;
inline constexpr int kMaxStepKeys = 128;
// Kernels take keys in steps, so lists of rows and buffers of scores extend past the last key.
inline constexpr int kRowListSlack = kMaxLanes;
inline constexpr int kScoreSlackKeys = 2 * kMaxLanes;

// How a row's elements are stored. Indexes the tables below, which hold null where there is no
// such kernel.
enum Encoding : uint8_t {
  kFloat32Row,
  kFloat16Row,
  kBFloat16Row,
  kFloat64Row,
  kBoolRow,
  kInt8Row,
  kFloat8E4M3Row,
  kFloat8E5M2Row,
  kFloat8E8M0Row,
  kInt4Row,
  kFloat4Row,
  kInt4PairRow,
  kFloat4PairRow,
  kEncodings,
};

enum class TileClass : uint8_t { kEmpty, kPartial, kFull };

struct RowList {
  const std::byte* const* starts;
  int count;
  int width;
  int64_t offset_bytes = 0;  // From each start to its row.
};

inline constexpr int kPrefetchChunkBytes = 256;

// Memory that is needed next, for a kernel to prefetch while it computes. Two lists of chunks take
// turns, because one core draws a tenth more from memory that way (Zen 3, `decode`).
struct Lookahead {
  const std::byte* const* next;
  const std::byte* const* after;
  int turns;
};

// A panel narrower than a vector repeats its rows to fill one: entry i is for row i % rows.
struct alignas(64) PanelSoftmax {
  float max[kMaxPanelRows];
  float sum[kMaxPanelRows];
  float rescale[kMaxPanelRows];  // What the last tile's new maximum does to older totals.
};

// Each row sees the tile's keys below `prefix_end`, and those in [begin, end).
struct PanelWindows {
  int32_t prefix_end[kMaxPanelRows];
  int32_t begin[kMaxPanelRows];
  int32_t end[kMaxPanelRows];
};

struct PanelSlopes {
  float slope[kMaxPanelRows];
  float position[kMaxPanelRows];  // Counted from the tile's first key.
};

// value = (code + offset) * scale
struct Scaling {
  static constexpr int kPerColumn = 0;
  static constexpr int kBlockWidth = 32;

  const float* scale;
  const float* offset;  // Null, or laid out as the scales are.
  // The arrays are [width] for kPerColumn, and else [row][blocks]. A single block spans its row.
  int blocks;
};

// The stages of a tile, for a panel of `rows` query rows. Scores are laid out [key][row].
//
// A wide panel has its rows in the vector lanes, and takes float32 K and V. A narrow one has the
// width in the lanes, and takes K and V as they are stored, if they are at least a vector wide.
// Packed queries and totals each take rows * (the width rounded up to lanes) floats.
struct PanelKernels {
  int rows;
  // `staged` is [rows][pitch], zero from `width` up to a multiple of the lanes.
  void (*pack_queries)(const float* staged, int pitch, int width, float scale, float* packed);
  // If present, score[kInt8Row] takes queries packed by this, in two vectors more for each row. It
  // needs rows at least two vectors wide, and cannot add.
  void (*pack_int8_queries)(const float* staged, int pitch, int width, float scale, float* packed);
  // With `add`, the products are added to the scores already there.
  void (*score[kEncodings])(const float* packed, const RowList& keys, const Lookahead& ahead,
                            bool add, float* scores);
  void (*scale_keys)(const float* factors, int keys, float* scores);
  void (*subtract_distances)(const PanelSlopes& alibi, int keys, float* scores);
  void (*hide_outside)(const PanelWindows& windows, int keys, float* scores);
  // `bias` is [rows][pitch]. Minus infinity replaces the score, whatever that was.
  void (*add_bias)(const float* bias, int pitch, int keys, float* scores);
  // Turns scores into weights.
  void (*softmax)(float* scores, int keys, PanelSoftmax& state);
  // totals = totals * state.rescale + weights . values
  void (*accumulate[kEncodings])(const float* weights, const RowList& values,
                                 const Lookahead& ahead, const PanelSoftmax& state, float* totals);
  void (*unpack_totals)(const float* totals, int width, float* staged, int pitch);
};

// Strides are in bytes, between the elements of a row.
struct RowKernels {
  // To float32 rows, zero from the width up to a multiple of the lanes. A boolean becomes a bias.
  void (*widen[kEncodings])(const RowList& rows, int64_t stride, float* staged, int pitch);
  void (*dequantize[kEncodings])(const RowList& rows, int64_t stride, const Scaling& scaling,
                                 float* staged, int pitch);
  // row = values * factor. `values` may be read up to a multiple of the lanes.
  void (*narrow[kEncodings])(const float* values, float factor, int width, std::byte* row,
                             int64_t stride);
  // Of a dense mask: empty if it hides every key, full if it changes no score.
  TileClass (*classify[kEncodings])(const RowList& rows, int64_t stride);
  // starts[i] = first + i * stride. It writes up to the next multiple of kRowListSlack.
  void (*list_rows)(const std::byte** starts, int count, const std::byte* first, int64_t stride);
  // total = total * own + other * weight. Counts are multiples of the lanes from here on.
  void (*blend)(float* total, float own, const float* other, float weight, int count);
  // total = total * own + float(value * factor) * weight, in float64.
  void (*add_to_doubles)(double* totals, double own, const float* values, float factor,
                         double weight, int count);
  // value = float(total * factor)
  void (*round_doubles)(const double* totals, double factor, int count, float* values);
  bool (*all_finite)(const float* values, int64_t count);
  // score = cap * tanh(score / cap). The count is rounded up to the lanes.
  void (*soft_cap)(float cap, int count, float* scores);
};

// Loops that find the machine's limits.
struct ProbeKernels {
  // Returns the floating-point operations done.
  double (*multiply_adds)(int64_t rounds);
  void (*read)(const std::byte* memory, size_t bytes);
};

inline constexpr int kNarrowPanels = 3;  // Of 1, 2 and 4 rows.
inline constexpr int kWidePanels = 3;    // Of 1, 2 and 3 vectors of rows.

// A step of K or V as 32-bit words of two or four elements, for dot-product instructions.
struct PackedStep {
  // K is [key][word of columns], and V is [column][word of keys]. The words of a row, and K's rows,
  // may be read up to the next multiple of kMaxLanes.
  uint32_t* words;
  float* units;  // What a code of 1 stands for, in each of those rows.
  float* mean;   // [width], which was taken from every key.
  int keys;
  int width;
};

// Wide panels' two products, on packed operands. Scores and totals are laid out as always.
struct PackedKernels {
  struct Panel {
    // Takes the room of PanelKernels::pack_int8_queries.
    void (*pack_queries)(const float* staged, int pitch, int width, float scale, float* packed);
    // Of `count` keys from `first`. `exact` is what PanelKernels::pack_queries made.
    void (*score)(const float* packed, const float* exact, const PackedStep& keys, int first,
                  int count, const Lookahead& ahead, float* scores);
    void (*accumulate)(const float* weights, const PackedStep& values, int first, int count,
                       const Lookahead& ahead, const PanelSoftmax& state, float* totals);
  };

  // A panel's keys start at a multiple of this, and end at one or with the step.
  int key_multiple;
  // `staged` is [keys][pitch], zero from the width up to a multiple of the lanes.
  void (*pack_keys)(const float* staged, int pitch, const PackedStep& packed);
  void (*pack_values)(const float* staged, int pitch, const PackedStep& packed);
  Panel wide[kWidePanels];
  // A thread calls these before and after it uses the products.
  void (*enter)();
  void (*leave)();
};

struct KernelTable {
  const char* name;
  int lanes;
  int narrow_rows;  // Up to this many rows, narrow panels beat wide ones.
  double slowness;  // The time of a multiply-add, over that of AVX2.
  PanelKernels narrow[kNarrowPanels];
  PanelKernels wide[kWidePanels];
  const PackedKernels* int8;      // Null, or for Compute::kInt8.
  const PackedKernels* bfloat16;  // Null, or for calls that are bfloat16 throughout.
  RowKernels rows;
  SplitKernels split;
  ProbeKernels probes;
};

extern const KernelTable kPortableKernels;
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kNeonKernels;

// What extensions add to those.
extern const PackedKernels kAvx512VnniKernels;
extern const PackedKernels kAvx512BFloat16Kernels;
extern const PackedKernels kAmxInt8Kernels;
extern const PackedKernels kAmxBFloat16Kernels;
extern const PackedKernels kNeonDotKernels;
extern const PackedKernels kNeonBFloat16Kernels;

}  // namespace splitcore
