#pragma once

#include "attention/cuda/attention_job.h"

namespace splitcore::cuda {

// The axes before a result's width, fastest first.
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
  MergeArray<std::byte> lse;  // Its data may be null.
  RowFormat out_format;
};

}  // namespace splitcore::cuda
