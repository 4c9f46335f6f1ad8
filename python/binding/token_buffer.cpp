// Binds the write of a decode step's token into a buffer of `splitcore.transformers.Cache`.
// Checking and copying it with PyTorch's operators would take as long as attention over a short
// context.
#include <cstring>

#include "bindings.h"
#include "torch_tensors.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;

// Returns true for a CPU tensor of [batch, heads, tokens, width] whose rows are contiguous.
bool has_contiguous_rows(const nb::dlpack::dltensor& tensor) {
  return tensor.device.device_type == nb::device::cpu::value && tensor.ndim == 4 &&
         tensor.strides[3] == 1;
}

// Does `buffer[:, :, slot] = token[:, :, 0]` and returns true, or else writes nothing and returns
// false. It writes only if both are plain CPU tensors that fit together, and the buffer's memory
// is still at `address`.
bool write_token(const TorchTensors& torch, nb::handle buffer, uintptr_t address, int64_t slot,
                 nb::handle token) {
  if (!torch.is_eager()) return false;
  const auto from = torch.view_if_plain(token);
  const auto to = torch.view_if_plain(buffer);
  if (!from || !to || !has_contiguous_rows(*from) || !has_contiguous_rows(*to)) return false;
  const auto* const source = static_cast<const std::byte*>(from->data) + from->byte_offset;
  auto* const target = static_cast<std::byte*>(to->data) + to->byte_offset;
  const bool fits = from->dtype == to->dtype && from->shape[0] == to->shape[0] &&
                    from->shape[1] == to->shape[1] && from->shape[2] == 1 &&
                    from->shape[3] == to->shape[3] && slot >= 0 && slot < to->shape[2];
  if (!fits || reinterpret_cast<uintptr_t>(target) != address) return false;

  const int64_t element_bytes = to->dtype.bits * to->dtype.lanes / 8;
  for (int64_t sequence = 0; sequence < to->shape[0]; ++sequence) {
    for (int64_t head = 0; head < to->shape[1]; ++head) {
      const int64_t from_row = sequence * from->strides[0] + head * from->strides[1];
      const int64_t to_row =
          sequence * to->strides[0] + head * to->strides[1] + slot * to->strides[2];
      std::memcpy(target + to_row * element_bytes, source + from_row * element_bytes,
                  to->shape[3] * element_bytes);
    }
  }
  return true;
}

}  // namespace

void bind_token_buffer(nb::module_& module) {
  module.def("write_token", &write_token, "torch"_a, "buffer"_a, "address"_a, "slot"_a, "token"_a);
}

}  // namespace splitcore::binding
