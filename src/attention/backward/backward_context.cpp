#include "attention/backward/backward_context.h"

#include <algorithm>

#include "rows/encoding.h"

namespace splitcore {
namespace {

// These two were tuned on `train-prefill` and `train-dit64`, on Zen 3. A strip is a whole number of
// every kernel's groups of keys.
constexpr int kBackwardStripKeys = 96;
constexpr double kRowBlockOfL2 = 0.5;
// The bytes for a thread's rows and keys. The rest of its 4 MiB is for the tiles and for staging.
constexpr int kRowsAndKeysBytes = 3400 << 10;

}  // namespace

BackwardTiling::BackwardTiling(const Tiling& forward, std::span<const OperandPair> pairs) {
  // Each operand is packed for two products, except v. Each row has its sums too, except d_out's.
  int row_floats = 0;
  int key_floats = 0;
  for (size_t index = 0; index < pairs.size(); ++index) {
    const int width = pairs[index].width();
    row_floats += forward.padded(width) * (index == kValuePair ? 2 : 3);
    key_floats += Tiling::pitch(width) * (index == kValuePair ? 1 : 2);
    first_column[index] = key_sums_pitch;
    key_sums_pitch += round_up(width, kMaxLanes);
  }
  key_sums_pitch = Tiling::pitch(key_sums_pitch);
  key_floats += 3 * key_sums_pitch;  // In the thread's scratch memory, and in two slots.

  const int row_bytes = row_floats * int{sizeof(float)};
  const int l2 = std::clamp(cache_sizes().l2_bytes, 256 << 10, 1 << 20);
  const int fitting_rows = static_cast<int>(l2 * kRowBlockOfL2 / row_bytes);
  block_rows =
      std::clamp(fitting_rows / kMaxPanelRows * kMaxPanelRows, kMaxPanelRows, kMaxBackwardRows);
  const int fitting_keys =
      (kRowsAndKeysBytes - block_rows * row_bytes) / (key_floats * int{sizeof(float)});
  const int strip_keys = std::min(kBackwardStripKeys, forward.prefill_tile_keys);
  ranges = {strip_keys, std::max(fitting_keys / strip_keys, 1) * strip_keys};
}

void BackwardContext::write_zeros(const MutableRowArray& array, RowIndex at) const {
  static constexpr std::array<float, kMaxWidth> kZeros{};
  forward.write_row(array, at, kZeros.data(), 1);
}

void BackwardContext::write_sums(const MutableRowArray& array, RowIndex at, int64_t first_column,
                                 std::span<const double> sums) const {
  const int64_t stride = array.element_stride_bytes;
  std::byte* const first = array.row(at) + first_column * stride;
  const auto count = static_cast<int>(sums.size());
  if (array.dtype == DType::kFloat64) {
    for (int i = 0; i < count; ++i) *reinterpret_cast<double*>(first + i * stride) = sums[i];
    return;
  }
  std::array<float, kMaxWidth> values;
  forward.kernels.vectors.round_doubles(sums.data(), 1, count, values.data());
  forward.row_kernels.store[encoding_of(array.dtype)](values.data(), 1, count, first, stride);
}

}  // namespace splitcore
