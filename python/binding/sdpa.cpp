// Binds the usual call of PyTorch's `scaled_dot_product_attention`, on plain 4-D tensors. Deciding
// in Python whether a call is of that kind would take longer than a small call's arithmetic.
#include <nanobind/stl/optional.h>

#include "attention/attention.h"
#include "bindings.h"
#include "borrowed_views.h"
#include "native_call.h"
#include "torch_tensors.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;

// Returns the view of a plain tensor that has one of these dtypes, and nothing for other objects.
std::optional<TensorView> view_if_plain(const TorchTensors& torch, BorrowedViews& views,
                                        nb::handle tensor, std::initializer_list<DType> dtypes) {
  if (!torch.has_plain_type(tensor) || !has_plain_flags(tensor, /*is_complex=*/false)) {
    return std::nullopt;
  }
  const nb::dlpack::dltensor view = views.borrow(tensor, "a tensor");
  const auto is_its_dtype = [&](DType dtype) { return dlpack_dtype(dtype) == view.dtype; };
  const auto* const dtype = std::ranges::find_if(dtypes, is_its_dtype);
  if (dtype == dtypes.end() || view.ndim > 4 || !has_storage(tensor, view)) return std::nullopt;
  return tensor_view_of(view, *dtype, "a tensor");
}

// PyTorch's `is_contiguous`, which ignores the strides of axes of size 1.
bool is_contiguous(const TensorView& tensor) {
  int64_t stride = 1;
  for (int axis = tensor.shape.rank(); axis-- > 0; stride *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

// Returns the result, or None if the call needs broadcasting or Python's full checks. It throws if
// the library refuses the call. `grouped` is PyTorch's `enable_gqa`, and `allocate` is
// `allocate_result` of _torch/broadcast.py.
nb::object sdpa_if_plain(const TorchTensors& torch, nb::handle query, nb::handle key,
                         nb::handle value, nb::handle attn_mask, bool causal,
                         std::optional<double> scale, bool grouped, bool int8, bool batch_invariant,
                         nb::handle allocate) {
  if (!torch.is_eager()) return nb::none();
  BorrowedViews views;
  views.reserve(5);
  const auto q =
      view_if_plain(torch, views, query, {DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  if (!q || q->shape.rank() != 4) return nb::none();
  const auto k = view_if_plain(torch, views, key, {q->dtype});
  const auto v = view_if_plain(torch, views, value, {q->dtype});
  if (!k || !v || k->shape.rank() != 4 || v->shape.rank() != 4 ||
      (!grouped && q->shape[1] != k->shape[1])) {
    return nb::none();
  }
  AttentionOptions options;
  if (scale) options.scoring.scale = static_cast<float>(*scale);
  if (int8) options.scoring.compute = Compute::kInt8;
  options.batch_invariant = batch_invariant;
  if (causal) options.mask = Mask::causal(Align::kTopLeft);
  if (!attn_mask.is_none()) {
    const auto mask =
        view_if_plain(torch, views, attn_mask, {DType::kBool, DType::kFloat32, q->dtype});
    if (!mask) return nb::none();
    (mask->dtype == DType::kBool ? options.mask.keep : options.scoring.bias) = mask;
  }

  const Inputs inputs{*q, *k, *v};
  PendingAttention call(inputs);
  const Dims shape = call.output_shape();
  // The result is contiguous if q is. Otherwise it must have the strides that PyTorch would choose.
  nb::object out = is_contiguous(*q)
                       ? torch.allocate(query, shape)
                       : allocate(query, key, value, attn_mask, nb::make_tuple(shape[0], shape[1]));
  const Outputs outputs{views.mutable_view(out, "out")};
  {
    const NativeCall native;
    call.run(outputs, options);
  }
  return out;
}

}  // namespace

void bind_sdpa(nb::module_& module) {
  module.def("sdpa_if_plain", &sdpa_if_plain, "torch"_a, "query"_a, "key"_a.none(),
             "value"_a.none(), "attn_mask"_a.none(), "causal"_a, "scale"_a.none(), "grouped"_a,
             "int8"_a, "batch_invariant"_a, "allocate"_a);
}

}  // namespace splitcore::binding
