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

enum class DecodeOperand : uint8_t {
  kKeysOrValues,
  kExtraKeys,
  kCleanedValues,  // V in a repair pass, which zeroes the non-finite elements of the staged copy.
};

// The rows are read in place wherever a kernel can do so. A repair pass gets products that give the
// same bits as those of the first pass.
DecodeReading choose_decode_reading(const RunContext& run, const StoredRows& rows,
                                    DecodeOperand operand);

}  // namespace splitcore
