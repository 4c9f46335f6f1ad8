// Chooses the products with which the decode driver reads an operand.
#pragma once

#include "attention/cpu/operand_strip.h"
#include "attention/kernels/decode_table.h"

namespace splitcore {

// The scales that the driver applies around the products. The products apply those of MX blocks
// along a row themselves, and any other scales are applied when the rows are staged.
enum class DriverScales : uint8_t {
  kNone,
  kOfKeys,         // K's scales multiply the scores, and V's scales the weights.
  kOfColumns,      // K's scales multiply the queries, and V's scales the finished accumulator.
  kOfTokenBlocks,  // MX blocks along the tokens: see `TokenBlockProducts`.
};

struct DecodeReading : Reading {
  const DecodeProducts* products = nullptr;  // [kDecodePanels]
  DriverScales driver_scales = DriverScales::kNone;
};

enum class DecodeOperand : uint8_t { kKeys, kValues, kExtraKeys };

// The rows keep their stored encoding wherever a kernel takes it. The choice does not depend on the
// strides, and is the same in a repair pass, so that neither changes a result's bits.
DecodeReading choose_decode_reading(const RunContext& run, const RowBlock& block,
                                    const StoredRows& rows, DecodeOperand operand);

}  // namespace splitcore
