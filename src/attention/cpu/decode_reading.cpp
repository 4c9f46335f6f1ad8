#include "attention/cpu/decode_reading.h"

#include "rows/encoding.h"

namespace splitcore {
namespace {

bool has_one_scale_per_key(const StoredRows& rows) {
  return rows.scale && rows.scale->width == 1 && !rows.offset && !rows.mx_axis;
}

// True if all the keys that a block reads for one head have the same scale for each column.
//
// Whether that is known depends on the paging, so it must not decide a batch-invariant result.
bool has_fixed_column_scales(const RunContext& run, const StoredRows& rows) {
  if (!rows.varies_by_column() || rows.offset || rows.mx_axis) return false;
  return rows.scale->token_stride_bytes == 0 &&
         (!run.call.pages || rows.scale->batch_stride_bytes == 0) && !run.call.shared &&
         !run.batch_invariant;
}

// True if the kernels should convert these rows' MX blocks in registers. Each panel does that
// again, so for more than two panels it is faster to stage the strip once.
bool converts_mx_blocks(const RowBlock& block, const StoredRows& rows) {
  return rows.mx_axis == BlockAxis::kDim && rows.data.width % kMxBlock == 0 && block.rows <= 8;
}

// Returns the table's products for the encoding of these rows, or null if it has none. The kernels
// load a row's last columns so that the load ends with the row, and that load must begin at a whole
// byte.
const DecodeProducts* products_for(const DecodeTable* table, const StoredRows& rows) {
  const RowArray& data = rows.data;
  if (table == nullptr || data.width < table->least_width ||
      (holds_pairs(data.dtype) && data.width % 2 != 0)) {
    return nullptr;
  }
  const auto& by_encoding = rows.mx_axis ? table->block_scaled : table->plain;
  const DecodeProducts* const products = by_encoding[encoding_of(data.dtype)];
  return products->score != nullptr ? products : nullptr;
}

// Returns the table of dot products that these rows may take, or null if they need float32 ones.
const DecodeTable* dot_table_for(const RunContext& run, const StoredRows& rows,
                                 const StoredRows& queries) {
  if (rows.data.dtype == DType::kBFloat16) {
    const bool is_exact = run.rounds_weights && queries.data.dtype == DType::kBFloat16;
    return is_exact ? run.kernels.bfloat16_decode : nullptr;
  }
  // The integer products round queries and weights to 16 bits, which can show in the last bits of a
  // float16 output, and shows in float32. The manual allows that only for int8 caches.
  const bool may_round = rows.data.dtype == DType::kInt8 || run.call.out.dtype == DType::kBFloat16;
  return may_round ? run.kernels.integer_decode : nullptr;
}

}  // namespace

DecodeReading choose_decode_reading(const RunContext& run, const RowBlock& block,
                                    const StoredRows& rows, DecodeOperand operand) {
  const bool is_extra = operand == DecodeOperand::kExtraKeys;
  const DecodeProducts* const for_staged = run.kernels.float_decode->plain[kFloat32Row];
  const StoredRows& queries = is_extra ? *run.call.q_extra : run.call.q;
  const DecodeProducts* products = products_for(dot_table_for(run, rows, queries), rows);
  if (products == nullptr) products = products_for(run.kernels.float_decode, rows);
  const bool has_kernel = products != nullptr;

  // The driver scales only the main operands. Extra keys' products are added to finished scores.
  if (!is_extra && has_one_scale_per_key(rows)) {
    return {{.as_stored = has_kernel, .scales_apart = 1},
            has_kernel ? products : for_staged,
            DriverScales::kOfKeys};
  }
  if (!has_kernel) return {{}, for_staged};
  if (!rows.scale) return {{.as_stored = true}, products};
  if (!is_extra && has_fixed_column_scales(run, rows)) {
    return {{.as_stored = true}, products, DriverScales::kOfColumns};
  }
  if (converts_mx_blocks(block, rows)) {
    return {{.as_stored = true, .scales_apart = static_cast<int>(rows.scale->width)}, products};
  }
  return {{}, for_staged};
}

}  // namespace splitcore
