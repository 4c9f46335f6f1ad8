#include "attention/cpu/decode_reading.h"

#include "rows/encoding.h"

namespace splitcore {
namespace {

bool has_one_scale_per_key(const StoredRows& rows) {
  return rows.scale && rows.scale->width == 1 && !rows.offset && !rows.mx_axis;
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
  // The integer products round queries and weights to 16 bits, which would show in a float32
  // output. The manual allows that only for int8 caches.
  const bool may_round = rows.data.dtype == DType::kInt8 || run.call.out.dtype != DType::kFloat32;
  return may_round ? run.kernels.integer_decode : nullptr;
}

}  // namespace

DecodeReading choose_decode_reading(const RunContext& run, const RowBlock& block,
                                    const StoredRows& rows, DecodeOperand operand) {
  const bool is_extra = operand == DecodeOperand::kExtraKeys;
  const DecodeProducts* const for_staged = run.kernels.float_decode->plain[kFloat32Row];
  // The products of extra keys are added to scores that already hold the main products, and so
  // cannot be scaled afterwards.
  const bool scales_keys = has_one_scale_per_key(rows) && !is_extra;
  if (rows.scale && !scales_keys && !converts_mx_blocks(block, rows)) return {{}, for_staged};

  const StoredRows& queries = is_extra ? *run.call.q_extra : run.call.q;
  const DecodeProducts* products = products_for(dot_table_for(run, rows, queries), rows);
  if (products == nullptr) products = products_for(run.kernels.float_decode, rows);
  if (products == nullptr) return {{.scales_apart = scales_keys ? 1 : 0}, for_staged, scales_keys};
  const int scales = rows.scale ? static_cast<int>(rows.scale->width) : 0;
  return {{.as_stored = true, .scales_apart = scales}, products, scales_keys};
}

}  // namespace splitcore
