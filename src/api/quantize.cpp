#include "api/check_device.h"
#include "api/check_operand.h"
#include "core/overlap.h"
#include "cpu/convert.h"
#include "runtime/executor.h"

namespace splitcore {
namespace {

DType code_dtype(Format format) {
  if (format == Format::kInt8) return DType::kInt8;
  if (format == Format::kFp8E5M2) return DType::kFloat8E5M2;
  return format == Format::kInt4 || format == Format::kMxFp4 ? DType::kUInt8 : DType::kFloat8E4M3;
}

// A pool of pages in a packed layout has four axes.
Layout layout_of(const TensorView& x, Layout layout) {
  return x.shape.rank() == 4 ? cache_layout(layout) : layout;
}

RowArray check_source(const TensorView& x, Layout layout) {
  std::optional<DType> any_dtype;
  return check_operand("x", Operand(x), layout_of(x, layout), any_dtype).data;
}

Dims scale_shape(Dims shape, const QuantizeOptions& options, AxisOrder axes) {
  if (is_mx(options.format)) {
    if (options.per != Per::kToken) {
      fail("per was given; expected none for ", options.format, ", whose scales go by blocks");
    }
    const int axis = options.block_axis == BlockAxis::kDim ? axes.element : axes.token;
    shape[axis] = ceil_div(shape[axis], kMxBlock);
    return shape;
  }
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const bool kept = (options.per == Per::kToken && axis != axes.element) ||
                      (options.per == Per::kChannel && axis == axes.element) ||
                      (options.per != Per::kTensor && axis == axes.head);
    if (!kept) shape[axis] = 1;
  }
  return shape;
}

}  // namespace

QuantizedShapes quantized_shapes(const TensorView& x, const QuantizeOptions& options) {
  const RowArray source = check_source(x, options.layout);
  const AxisOrder axes = AxisOrder::of(layout_of(x, options.layout));
  QuantizedShapes shapes{x.shape, code_dtype(options.format), scale_shape(x.shape, options, axes),
                         is_mx(options.format) ? DType::kUInt8 : DType::kFloat32};
  if (shapes.data_dtype == DType::kUInt8) shapes.data[axes.element] = ceil_div(source.width, 2);
  return shapes;
}

MutableOperand quantize(const TensorView& x, const MutableTensorView& data,
                        const MutableTensorView& scale, const QuantizeOptions& options,
                        Executor* executor) {
  const QuantizedShapes shapes = quantized_shapes(x, options);
  const RowArray source = check_source(x, options.layout);
  check_on_cpu("x", x);
  check_shape("data", data.shape, shapes.data);
  check_shape("scale", scale.shape, shapes.scale);
  if (!is_mx(options.format)) check_dtype("scale", scale.dtype, {shapes.scale_dtype});
  const MutableOperand result(data, {options.format, scale, {}, options.block_axis, source.width});
  std::optional<DType> any_dtype;
  const MutableStoredRows target =
      check_operand("data", result, layout_of(x, options.layout), any_dtype);
  for_each_tensor("data", result, [&](const Name& name, const TensorView& output) {
    check_on_cpu(name, output);
    check_distinct_elements(name, output);
    check_disjoint(name, output, "x", x);
  });
  check_disjoint("scale", scale, "data", data);
  quantize_rows(source, target, executor_or_default(executor));
  return result;
}

Dims value_shape(const Operand& operand) {
  const AxisOrder axes = own_axes(operand);
  Dims shape = operand.data.shape;
  shape[axes.element] = check_operand("data", operand, axes).data.width;
  return shape;
}

void dequantize(const Operand& operand, const MutableTensorView& out, Executor* executor) {
  check_tensor("out", out, {DType::kFloat32});
  check_shape("out", out.shape, value_shape(operand));
  check_distinct_elements("out", out);
  for_each_tensor("data", operand, [&](const Name& name, const TensorView& input) {
    check_on_cpu(name, input);
    check_disjoint("out", out, name, input);
  });
  check_on_cpu("out", out);
  const AxisOrder axes = own_axes(operand);
  dequantize_rows(check_operand("data", operand, axes), as_rows(out, axes),
                  executor_or_default(executor));
}

}  // namespace splitcore
