// Chooses the products with which the decode driver reads an operand.
#pragma once

#include "attention/cpu/operand_strip.h"
#include "attention/kernels/decode_table.h"

namespace splitcore {

struct DecodeReading : Reading {
  const DecodeProducts* products = nullptr;  // [kDecodePanels]
  // True if the driver must apply each key's scale: to its scores for K, or to its weights for V.
  // The products apply MX scales themselves.
  bool scales_keys = false;
};

enum class DecodeOperand : bool { kKeysOrValues, kExtraKeys };

// The rows keep their stored encoding wherever a kernel takes it. The choice does not depend on the
// strides, and is the same in a repair pass, so that neither changes a result's bits.
DecodeReading choose_decode_reading(const RunContext& run, const RowBlock& block,
                                    const StoredRows& rows, DecodeOperand operand);

}  // namespace splitcore
