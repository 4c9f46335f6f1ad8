#pragma once

#include <array>
#include <optional>

#include "core/check.h"
#include "runtime/placement.h"
#include "splitcore/gradients.h"

namespace splitcore {

// Checks where a call's tensors lie: all on one device, and with nothing overlapping an output.
//
// Each tensor is added once, after it has passed `check_tensor`. All outputs must be added before
// any input. The object borrows the outputs' names.
class CallMemory {
 public:
  // `first` is the tensor on whose device the others must be. It must still be added as an input.
  CallMemory(const char* first_name, const TensorView& first);

  void add_output(const char* name, const TensorView& output);
  void add_input(const Name& name, const TensorView& input);
  // Adds the operand's data, scale and offset as inputs.
  void add_operand(std::string_view name, const Operand& operand);

  const Placement& placement() const { return placement_; }

 private:
  // A backward pass has the most outputs: one for each field of `Gradients`.
  static constexpr int kMaxOutputs = 7;

  struct Output {
    const char* name;
    TensorView view;
  };

  Placement placement_;
  std::array<std::optional<Output>, kMaxOutputs> outputs_;
  int output_count_ = 0;
};

// Checks an output that has one float32 for each row of a result of `shape`, such as lse.
void check_row_output(const char* name, const MutableTensorView& output, const Dims& shape,
                      CallMemory& memory);

// Checks `out` and `lse` for a result of `shape`. `dtype` is the inputs' dtype, if they have one.
void check_outputs(const Outputs& outputs, const Dims& shape, std::optional<DType> dtype,
                   CallMemory& memory);

// Checks an input that must have exactly this shape, and adds it.
void check_input(const Name& name, const TensorView& input, DTypes dtypes, const Dims& shape,
                 CallMemory& memory);

// Checks the gradients that arrive at a result of this shape and dtype, and adds them as inputs.
void check_incoming(const OutputGradients& incoming, const Dims& shape, DType dtype,
                    CallMemory& memory);

}  // namespace splitcore
