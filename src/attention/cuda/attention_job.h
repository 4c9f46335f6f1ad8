// The arguments of the attention kernels. Every pointer is to GPU memory, and an array whose `data`
// is null is absent.
#pragma once

#include "attention/cuda/task_table.h"
#include "attention/geometry/sequence.h"
#include "attention/geometry/softmax_state.h"
#include "core/pages.h"
#include "core/row_array.h"

namespace splitcore::cuda {

// How the tensor-core kernels bring an operand's rows into shared memory.
enum class Transfer : uint8_t {
  kNone,
  kCopy,      // Asynchronously, 16 bytes at a time.
  kCodes,     // The same for 8-bit codes, which are then dequantised in place.
  kElements,  // One by one, from any strides and format.
};

struct JobOperand {
  RowArray data;
  RowArray scale;
  RowArray offset;
  // A scale serves 2 to the power of these.
  uint8_t scale_token_shift = 0;
  uint8_t scale_column_shift = 0;
  bool has_row_scale = false;  // One scale for a whole row, and no offset.
  // Its codes are staged as they are, which rounds nothing, and that scale multiplies the scores.
  bool keeps_codes = false;
  Transfer transfer = Transfer::kNone;
  int32_t first_column = 0;  // In the dot product.
};

// The dot product has a main and an extra part.
inline constexpr int kDotParts = 2;

struct KeySource {
  JobOperand k[kDotParts];
  JobOperand v;
};

// Rows that results are stored in.
struct RowFormat {
  DType dtype = DType::kFloat32;
  bool takes_quads = false;  // Whether four elements can be stored at once.
  int32_t width = 0;
  int64_t element_stride_bytes = 0;
};

// Rows over only some of their keys.
struct JobPartials {
  SoftmaxState* states = nullptr;
  float* accumulator = nullptr;  // [rows][AttentionJob::partial_format.width]
};

struct JobSequence : Sequence {
  bool refused = false;  // For a bad length or page id. Its rows are NaN.
};

// One pass of a call.
struct AttentionJob {
  static constexpr int kPlainKernel = -1;

  DType dtype = DType::kFloat32;
  int32_t kernel = kPlainKernel;  // Or an index of `kTensorTiles`.

  const Task* tasks = nullptr;
  const int32_t* worker_starts = nullptr;
  const TaskMerge* merges = nullptr;
  int64_t merge_count = 0;
  int32_t most_merge_rows = 0;
  int32_t prefill_tile_keys = 0;
  int32_t decode_tile_keys = 0;
  CutRule cut_rule = CutRule::kProportional;
  const CascadeQuery* cascade_queries = nullptr;  // Null in the main pass.

  const JobSequence* sequences = nullptr;
  int32_t batch = 0;
  int32_t group = 1;
  int32_t shared_keys = 0;
  int32_t qk_width = 0;
  bool varlen = false;
  bool paged = false;
  bool v_starts_k = false;      // V is the first columns of K, as in MLA.
  bool has_blank_rows = false;  // Whether there may be padding or refused sequences.

  JobOperand q[kDotParts];
  KeySource sources[2];  // The shared prefix, then the sequences' own keys.
  PageTable pages;
  DenseMaskIndex mask_index;

  // The kernels hold scores in units of this. It is the scale where nothing else is done to them,
  // which saves a multiplication, and else 1.
  float score_unit = 1;
  float scale = 1;    // What is left to multiply the products by.
  float softcap = 0;  // Zero for none.
  RowArray bias;
  RowArray keep;
  RowArray tree;
  RowArray alibi_slopes;
  RowArray sinks;

  MutableRowArray out;
  MutableRowArray lse;
  RowFormat out_format;
  RowFormat partial_format;
  JobPartials parts;
  JobPartials cascade_rows;  // [pooled query][head], over the shared prefix.
};

// The queries' or the keys' lengths and starts that lie on the GPU, as rows of one integer.
struct SpanSource {
  RowArray lens;
  RowArray starts;
  int64_t capacity = 0;
  bool may_be_shorter = false;  // Than the host's length, which is never passed.
  bool takes_rest = false;      // The length is what the start leaves of the capacity.
};

// Completes the sequences that the host placed, and refuses those with bad lengths or page ids.
struct SequenceJob {
  JobSequence* sequences = nullptr;
  const BandRule* rules = nullptr;
  int64_t batch = 0;
  int64_t shared_keys = 0;
  SpanSource queries;
  SpanSource keys;
  bool varlen_keys = false;  // Their starts then follow from the lengths on the GPU.
  bool paged = false;
  PageTable pages;
  int64_t pool_pages = 0;
};

}  // namespace splitcore::cuda
