#include "attention/cpu/decode_reading.h"

#include "rows/encoding.h"

namespace splitcore {
namespace {

bool has_one_scale_per_key(const StoredRows& rows) {
  return rows.scale && rows.scale->width == 1 && !rows.offset && !rows.mx_axis;
}

bool has_whole_mx_blocks(const StoredRows& rows) {
  return rows.mx_axis == BlockAxis::kDim && rows.data.width % kMxBlock == 0;
}

// Returns the table's products that read these rows in place, or null if it has none. The kernels
// load a row's last columns so that the load ends with the row, and that load must begin at a whole
// byte.
const DecodeProducts* products_in_place(const DecodeTable* table, const StoredRows& rows) {
  const RowArray& data = rows.data;
  if (table == nullptr || !data.has_dense_rows() || data.width < table->least_width ||
      (holds_pairs(data.dtype) && data.width % 2 != 0)) {
    return nullptr;
  }
  const auto& by_encoding = rows.mx_axis ? table->block_scaled : table->plain;
  const DecodeProducts* const products = by_encoding[encoding_of(data.dtype)];
  return products->score != nullptr ? products : nullptr;
}

// The table for the operand's floats, or for its codes once they are converted to floats.
const DecodeTable& table_for_floats(const RunContext& run, const StoredRows& rows,
                                    const StoredRows& queries) {
  const DecodeTable* const dots = run.kernels.bfloat16_decode;
  const bool takes_dots =
      run.rounds_weights && dots != nullptr && rows.data.width >= dots->least_width &&
      rows.data.dtype == DType::kBFloat16 && queries.data.dtype == DType::kBFloat16;
  return takes_dots ? *dots : *run.kernels.float_decode;
}

// The integer products round queries and weights to 16 bits, which would show in a float32 output.
// The accuracy that int8 caches guarantee allows for that.
bool may_take_integers(const RunContext& run, const StoredRows& rows) {
  return rows.data.dtype == DType::kInt8 || run.call.out.dtype != DType::kFloat32;
}

}  // namespace

DecodeReading choose_decode_reading(const RunContext& run, const StoredRows& rows,
                                    DecodeOperand operand) {
  const bool is_extra = operand == DecodeOperand::kExtraKeys;
  const DecodeTable& floats =
      table_for_floats(run, rows, is_extra ? *run.call.q_extra : run.call.q);
  const DecodeProducts* const for_staged = floats.plain[kFloat32Row];
  // The products of extra keys are added to scores that already hold the main products, and so
  // cannot be scaled afterwards.
  const bool scales_keys = has_one_scale_per_key(rows) && !is_extra;
  if (rows.scale && !scales_keys && !has_whole_mx_blocks(rows)) return {{}, for_staged};

  // The codes that the integer products take are always finite, so a repair pass need not stage V.
  const DecodeProducts* products =
      may_take_integers(run, rows) ? products_in_place(run.kernels.integer_decode, rows) : nullptr;
  if (products == nullptr && operand != DecodeOperand::kCleanedValues) {
    products = products_in_place(&floats, rows);
  }
  if (products == nullptr) return {{.scales_apart = scales_keys ? 1 : 0}, for_staged, scales_keys};
  const int scales = rows.scale ? static_cast<int>(rows.scale->width) : 0;
  return {{.in_place = true, .scales_apart = scales}, products, scales_keys};
}

}  // namespace splitcore
