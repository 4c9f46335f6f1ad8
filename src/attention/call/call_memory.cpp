#include "attention/call/call_memory.h"

#include "core/check_operand.h"
#include "core/overlap.h"

namespace splitcore {

CallMemory::CallMemory(const char* first_name, const TensorView& first)
    : placement_(first_name, first.device) {
  placement_.add(first_name, first);
}

void CallMemory::add_output(const char* name, const TensorView& output) {
  check_distinct_elements(name, output);
  placement_.add(name, output);
  for (const auto& other : std::span(outputs_).first(output_count_)) {
    check_disjoint(name, output, other->name, other->view);
  }
  outputs_.at(output_count_++) = {name, output};
}

void CallMemory::add_input(const Name& name, const TensorView& input) {
  placement_.add(name, input);
  for (const auto& output : std::span(outputs_).first(output_count_)) {
    check_disjoint(output->name, output->view, name, input);
  }
}

void CallMemory::add_operand(std::string_view name, const Operand& operand) {
  for_each_tensor(name, operand,
                  [this](const Name& part, const TensorView& input) { add_input(part, input); });
}

void check_row_output(const char* name, const MutableTensorView& output, const Dims& shape,
                      CallMemory& memory) {
  check_tensor(name, output, {DType::kFloat32});
  check_shape(name, output.shape, without_last_axis(shape));
  memory.add_output(name, output);
}

void check_outputs(const Outputs& outputs, const Dims& shape, std::optional<DType> dtype,
                   CallMemory& memory) {
  if (dtype) check_dtype("out", outputs.out.dtype, {*dtype, DType::kFloat32});
  check_tensor("out", outputs.out, kComputeDTypes);
  check_shape("out", outputs.out.shape, shape);
  memory.add_output("out", outputs.out);
  if (outputs.lse) check_row_output("lse", *outputs.lse, shape, memory);
}

void check_input(const Name& name, const TensorView& input, DTypes dtypes, const Dims& shape,
                 CallMemory& memory) {
  check_tensor(name, input, dtypes);
  check_shape(name, input.shape, shape);
  memory.add_input(name, input);
}

void check_incoming(const OutputGradients& incoming, const Dims& shape, DType dtype,
                    CallMemory& memory) {
  check_input("d_out", incoming.out, {dtype}, shape, memory);
  if (incoming.lse) {
    check_input("d_lse", *incoming.lse, {DType::kFloat32}, without_last_axis(shape), memory);
  }
}

}  // namespace splitcore
