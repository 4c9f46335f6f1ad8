// The argument of the kernel that runs the public `merge`. Every pointer is to GPU memory.
#pragma once

#include "attention/cuda/attention_job.h"

namespace splitcore::cuda {

// The most axes that can index a result's rows. Sizes and strides list the fastest axis first.
inline constexpr int kMergeAxes = Dims::kMaxRank - 1;

template <class Byte>
struct MergeArray {
  Byte* data;
  int64_t strides_bytes[kMergeAxes];
};

struct alignas(16) MergePart {
  MergeArray<const std::byte> out;
  MergeArray<const std::byte> lse;
  int64_t element_stride_bytes;
};

struct MergeJob {
  const MergePart* parts;
  int64_t part_count;
  DType part_dtype;
  int64_t rows;
  int64_t sizes[kMergeAxes];
  MergeArray<std::byte> out;
  MergeArray<std::byte> lse;  // `data` is null if the caller wants no lse.
  RowFormat out_format;
};

}  // namespace splitcore::cuda
