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

// Each panel converts MX codes in its registers again. So for more than two panels it is faster to
// stage the strip once (`mxfp8` and `mxfp4` with 3 and 4 queries, on Zen 3), unless the conversion
// is a table look-up.
bool has_few_panels(const RowBlock& block) {
  constexpr int kTwoPanels = 2 * 4;
  return block.rows <= kTwoPanels;
}

// True if the driver may take MX blocks along the tokens one at a time. They restart in each page,
// so small pages make them too short for that, and a batch-invariant call always stages.
bool has_long_token_blocks(const RunContext& run, const StoredRows& rows) {
  return rows.mx_axis == BlockAxis::kTokens && !run.batch_invariant &&
         (!run.call.pages || run.call.pages->page_slots >= kMxBlock / 2);
}

// Returns the table's products for the encoding of these rows, or null if it has none. The kernels
// load a row's last columns so that the load ends with the row, and that load must begin at a whole
// byte.
const DecodeProducts* products_for(const DecodeTable* table, const StoredRows& rows) {
  const RowArray& data = rows.data;
  if (table == nullptr || data.width < table->least_width ||
      data.width % table->width_multiple != 0 || (holds_pairs(data.dtype) && data.width % 2 != 0)) {
    return nullptr;
  }
  const auto& by_encoding = rows.mx_axis == BlockAxis::kDim ? table->block_scaled : table->plain;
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

// Returns the fastest products that these rows may take, or null if no kernel reads their encoding.
const DecodeProducts* fastest_products(const RunContext& run, const StoredRows& rows,
                                       DecodeOperand operand) {
  const AttentionKernels& kernels = run.kernels;
  const StoredRows& queries = operand == DecodeOperand::kExtraKeys ? *run.call.q_extra : run.call.q;
  const bool has_bfloat16_queries = queries.data.dtype == DType::kBFloat16;
  // The tables' `score` needs bfloat16 queries. If K has a scale for each column, the queries are
  // multiplied by those, and then stay exact only if the scales are MX powers of two.
  const bool takes_tables = operand == DecodeOperand::kValues ||
                            (has_bfloat16_queries && (rows.mx_axis || !rows.varies_by_column()));
  for (const DecodeTable* table :
       {run.rounds_weights && has_bfloat16_queries ? kernels.bfloat16_decode : nullptr,
        takes_tables ? kernels.tabled_decode : nullptr,
        may_take_integers(run, rows, operand) ? kernels.integer_decode : nullptr,
        kernels.float_decode}) {
    if (const DecodeProducts* products = products_for(table, rows)) return products;
  }
  return nullptr;
}

}  // namespace

DecodeReading choose_decode_reading(const RunContext& run, const RowBlock& block,
                                    const StoredRows& rows, DecodeOperand operand) {
  const bool is_extra = operand == DecodeOperand::kExtraKeys;
  const DecodeProducts* const for_staged = run.kernels.float_decode->plain[kFloat32Row];
  const DecodeProducts* const products = fastest_products(run, rows, operand);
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
  const bool is_tabled = products == products_for(run.kernels.tabled_decode, rows);
  if (!has_few_panels(block) && !is_tabled) return {{}, for_staged};
  if (!is_extra && has_long_token_blocks(run, rows) && products->takes_token_blocks()) {
    return {{.as_stored = true}, products, DriverScales::kOfTokenBlocks};
  }
  if (rows.mx_axis == BlockAxis::kDim && rows.data.width % kMxBlock == 0) {
    return {{.as_stored = true, .scales_apart = static_cast<int>(rows.scale->width)}, products};
  }
  return {{}, for_staged};
}

}  // namespace splitcore
