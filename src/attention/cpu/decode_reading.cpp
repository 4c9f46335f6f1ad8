#include "attention/cpu/decode_reading.h"

#include "rows/encoding.h"

namespace splitcore {
namespace {

bool has_one_scale_per_key(const StoredRows& rows) {
  return rows.scale && rows.scale->width == 1 && !rows.offset && !rows.mx_axis;
}

// True if the driver may apply the scales of the columns once for all of a head's keys. That needs
// scales without a token or page axis, and no shared prefix, which has scales of its own.
//
// A pool may also repeat the same scales for each page, and is then staged. So a batch-invariant
// call, whose bits must not depend on the paging, always stages.
bool has_fixed_column_scales(const RunContext& run, const StoredRows& rows) {
  if (!rows.varies_by_column() || rows.offset || rows.mx_axis) return false;
  return rows.scale->tokens == 1 && (!run.call.pages || rows.scale->batch == 1) &&
         !run.call.shared && !run.batch_invariant;
}

// True if the kernels should convert these rows' MX blocks in registers. Each panel does that
// again, so for more than two panels it is faster to stage the strip once (`mxfp8` and `mxfp4` with
// 3 and 4 queries, on Zen 3).
bool converts_mx_blocks(const RowBlock& block, const StoredRows& rows) {
  constexpr int kTwoPanels = 2 * 4;
  return rows.mx_axis == BlockAxis::kDim && rows.data.width % kMxBlock == 0 &&
         block.rows <= kTwoPanels;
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

// True if the integer products are accurate enough for these rows. They round queries and weights
// to 16 bits, which hardly shows in a bfloat16 output. The accuracy guarantee also allows it for
// any output from an int8 cache whose columns share their scales.
//
// If V's columns have scales of their own, the kernel cannot tell which of its sums matter, and so
// cannot judge whether the weights need more bits.
bool may_take_integers(const RunContext& run, const StoredRows& rows, DecodeOperand operand) {
  const bool has_rough_output = run.call.out.dtype == DType::kBFloat16;
  if (rows.varies_by_column()) return has_rough_output && operand != DecodeOperand::kValues;
  return has_rough_output || rows.data.dtype == DType::kInt8;
}

// Returns the table of dot products that these rows may take, or null if they need float32 ones.
const DecodeTable* dot_table_for(const RunContext& run, const StoredRows& rows,
                                 DecodeOperand operand) {
  if (rows.data.dtype != DType::kBFloat16) {
    return may_take_integers(run, rows, operand) ? run.kernels.integer_decode : nullptr;
  }
  const StoredRows& queries = operand == DecodeOperand::kExtraKeys ? *run.call.q_extra : run.call.q;
  const bool is_exact = run.rounds_weights && queries.data.dtype == DType::kBFloat16;
  return is_exact ? run.kernels.bfloat16_decode : nullptr;
}

}  // namespace

DecodeReading choose_decode_reading(const RunContext& run, const RowBlock& block,
                                    const StoredRows& rows, DecodeOperand operand) {
  const bool is_extra = operand == DecodeOperand::kExtraKeys;
  const DecodeProducts* const for_staged = run.kernels.float_decode->plain[kFloat32Row];
  const DecodeProducts* products = products_for(dot_table_for(run, rows, operand), rows);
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
