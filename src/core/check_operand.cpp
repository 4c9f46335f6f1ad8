#include "core/check_operand.h"

#include "core/integers.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

// Checks a tensor of codes, and returns the dtype that says how they are stored. uint8 data is
// taken as the raw bytes of the format's usual dtype, which for a 4-bit format has two codes in a
// byte.
DType check_codes(const Name& name, const TensorView& data, Format format) {
  const auto accept = [&](DType usual, DType other) {
    check_tensor(name, data, {DType::kUInt8, usual, other});
    return data.dtype == DType::kUInt8 ? usual : data.dtype;
  };
  switch (format) {
    case Format::kInt4:
      return accept(DType::kInt4Pair, DType::kInt4);
    case Format::kMxFp4:
      return accept(DType::kFloat4E2M1Pair, DType::kFloat4E2M1);
    case Format::kFp8E4M3:
    case Format::kMxFp8:
      return accept(DType::kFloat8E4M3, DType::kFloat8E4M3);
    case Format::kFp8E5M2:
      return accept(DType::kFloat8E5M2, DType::kFloat8E5M2);
    default:
      // uint8 would suggest unsigned codes, which these are not.
      check_tensor(name, data, {DType::kInt8});
      return DType::kInt8;
  }
}

// Returns the number of codes in a row of `stored` bytes. The caller's `width`, if given, must
// agree, except that it may leave the second code of the last pair unused.
int64_t check_code_width(const Name& name, DType dtype, int64_t stored,
                         std::optional<int64_t> width) {
  const int64_t full = holds_pairs(dtype) ? 2 * stored : stored;
  if (width && *width != full && !(holds_pairs(dtype) && *width == full - 1)) {
    fail(name, " has width ", *width, "; expected the ", full, " codes that each row stores");
  }
  return width.value_or(full);
}

// Checks that scales or offsets broadcast to the shape `values`, and returns them as rows.
template <class Void>
auto check_factors(const Name& name, const BasicTensorView<Void>& factors, const Dims& values,
                   AxisOrder axes) {
  check_tensor(name, factors, kFloatDTypes);
  const int missing = values.rank() - factors.shape.rank();
  bool fits = missing >= 0;
  for (int axis = 0; fits && axis < factors.shape.rank(); ++axis) {
    fits = factors.shape[axis] == 1 || factors.shape[axis] == values[axis + missing];
  }
  if (!fits) fail(name, " has shape ", factors.shape, "; expected it to broadcast to ", values);
  return as_rows(factors, axes.broadcast(missing));
}

// Checks an operand's scales and offsets, and adds them to `rows`. `values` is the operand's shape
// after dequantising.
template <class Void>
void add_scales(const Name& name, const BasicQuantization<Void>& quantization, Dims values,
                AxisOrder axes, BasicStoredRows<ByteOf<Void>>& rows) {
  const Name scale_name(name.argument, "scale");
  if (!is_mx(quantization.format)) {
    if (quantization.block_axis != BlockAxis::kDim) {
      fail("block_axis was given; expected none for ", quantization.format,
           ", which has no blocks");
    }
    rows.scale = check_factors(scale_name, quantization.scale, values, axes);
    if (const auto& offset = quantization.offset) {
      rows.offset = check_factors({name.argument, "offset"}, *offset, values, axes);
    }
    return;
  }
  if (quantization.offset) fail(name, " has an offset; expected none with ", quantization.format);
  const int axis = quantization.block_axis == BlockAxis::kDim ? axes.element : axes.token;
  if (axis < 0) fail(name, " has shape ", values, "; expected a token axis for its blocks");
  values[axis] = ceil_div(values[axis], kMxBlock);
  check_tensor(scale_name, quantization.scale, {DType::kUInt8, DType::kFloat8E8M0});
  check_shape(scale_name, quantization.scale.shape, values);
  rows.scale = as_rows(quantization.scale, axes);
  rows.scale->dtype = DType::kFloat8E8M0;
  rows.mx_axis = quantization.block_axis;
}

template <class Void>
BasicStoredRows<ByteOf<Void>> check_rows(const Name& name, const BasicOperand<Void>& operand,
                                         AxisOrder axes, std::optional<DType>& float_dtype) {
  const auto& quantization = operand.quantization;
  DType dtype = operand.data.dtype;
  Dims values = operand.data.shape;
  int64_t& width = values[axes.element];
  if (quantization) {
    dtype = check_codes(name, operand.data, quantization->format);
    width = check_code_width(name, dtype, width, quantization->width);
  } else {
    if (float_dtype) check_dtype(name, dtype, {*float_dtype});
    check_tensor(name, operand.data, kComputeDTypes);
    float_dtype = dtype;
  }
  if (width < 1 || width > kMaxWidth) {
    fail(name, " has width ", width, "; expected 1 to ", kMaxWidth);
  }
  BasicStoredRows<ByteOf<Void>> rows{as_rows(operand.data, axes)};
  rows.data.dtype = dtype;
  rows.data.width = width;
  if (quantization) add_scales(name, *quantization, values, axes, rows);
  return rows;
}

AxisOrder check_axes(const Name& name, const Dims& shape, Layout layout) {
  const AxisOrder axes = AxisOrder::of(layout);
  if (shape.rank() != axes.element + 1) {
    fail(name, " has shape ", shape, "; expected ", axes.element + 1, " axes, in the order '",
         layout, "'");
  }
  if (layout != Layout::kThd && shape[axes.token] > kMaxTokens) {
    fail(name, " has ", shape[axes.token], " tokens; expected at most ", kMaxTokens);
  }
  return axes;
}

}  // namespace

template <class Void>
BasicStoredRows<ByteOf<Void>> check_operand(const Name& name, const BasicOperand<Void>& operand,
                                            Layout layout, std::optional<DType>& dtype) {
  return check_rows(name, operand, check_axes(name, operand.data.shape, layout), dtype);
}

template StoredRows check_operand(const Name&, const Operand&, Layout, std::optional<DType>&);
template MutableStoredRows check_operand(const Name&, const MutableOperand&, Layout,
                                         std::optional<DType>&);

AxisOrder own_axes(const Operand& operand) {
  const Dims& shape = operand.data.shape;
  if (shape.rank() < 1 || shape.rank() > 4)
    fail("data has shape ", shape, "; expected 1 to 4 axes");
  // Choose between "bshd" and "bhsd". The choice matters only for MX blocks along the tokens, where
  // the token axis is shorter in the scales than in the data. So the order is "bshd" if axis
  // `first` is shorter. An axis of size 0 or 1 is never shorter, so if `first` has that size, the
  // order is "bshd" unless the next axis is shorter.
  bool tokens_first = false;
  if (const auto& quantization = operand.quantization;
      quantization && shape.rank() >= 3 && quantization->scale.shape.rank() == shape.rank()) {
    const Dims& scale = quantization->scale.shape;
    const int first = shape.rank() - 3;
    tokens_first =
        scale[first] != shape[first] || (shape[first] <= 1 && scale[first + 1] == shape[first + 1]);
  }
  return AxisOrder::of(tokens_first ? Layout::kBshd : Layout::kBhsd).broadcast(4 - shape.rank());
}

StoredRows check_operand(const Name& name, const Operand& operand, AxisOrder axes) {
  std::optional<DType> any_dtype;
  return check_rows(name, operand, axes, any_dtype);
}

}  // namespace splitcore
