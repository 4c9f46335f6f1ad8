#include "attention/cuda/gpu_model.h"

#include <algorithm>

#include "core/dtype.h"

namespace splitcore {
namespace {

// The peak rates of one multiprocessor, of which an H100 SXM has 132.
constexpr double kTensorOperationsPerNs = 989.4e3 / 132;
constexpr double kPlainOperationsPerNs = 66.9e3 / 132;
constexpr double kBytesPerNs = 3350.0 / 132;
// An estimate of the latency of GPU memory. A thread block waits for a few such reads before its
// first tile.
constexpr double kLatencyNs = 500;

double stored_bytes(const HeadShape& shape) {
  if (!shape.kv_format) return static_cast<double>(traits(shape.dtype).bytes);
  return shape.kv_format == Format::kInt4 || shape.kv_format == Format::kMxFp4 ? 0.5 : 1;
}

}  // namespace

// The kernels compute a whole tile, whatever the mask hides and however few rows it has, so a
// tile's cost depends only on its keys. Prefill is not charged for reading K and V, on the
// assumption that the row blocks of one head find them in the cache.
MachineModel gpu_model(const HeadShape& shape, int workers, int workers_each) {
  const std::optional<int> kernel = tensor_kernel_for(shape.dtype, shape.qk_width, shape.v_width);
  const BlockTile prefill = kernel ? kTensorTiles[*kernel].prefill : kPlainTile;
  const BlockTile decode = kernel ? kTensorTiles[*kernel].decode : kPlainTile;
  const double width = shape.qk_width + shape.v_width;
  const double byte_ns = workers_each / kBytesPerNs;
  const double pair_ns =
      2 * width * workers_each / (kernel ? kTensorOperationsPerNs : kPlainOperationsPerNs);
  const double read_ns = width * stored_bytes(shape) * byte_ns;
  return {
      .workers = workers,
      .decode_rows = decode.rows,
      .panel_rows = prefill.rows,
      .block_rows = prefill.rows,
      .prefill = {.keys = prefill.keys, .key_ns = prefill.rows * pair_ns, .pads_keys = true},
      .decode = {.keys = decode.keys,
                 .key_ns = std::max(read_ns, decode.rows * pair_ns),
                 .pads_keys = true},
      .item_ns = 3 * kLatencyNs,
      .item_row_ns = width * static_cast<double>(traits(shape.dtype).bytes) * byte_ns,
      .merge_ns = kLatencyNs,
      .merge_row_ns = 2.0 * shape.v_width * sizeof(float) * byte_ns,
      .min_share_ns = 4 * kLatencyNs,
  };
}

}  // namespace splitcore
