// Checks of where a call's memory lies.
#pragma once

#include <optional>

#include "core/check.h"

namespace splitcore {

// Checks that a tensor is in CPU memory, for the operations that have no GPU kernels.
void check_on_cpu(const Name& name, const TensorView& tensor);

// Checks that all of a call's tensors are on one device, and finds out which GPU that is. `first`
// names the tensor that decides the device, for error messages.
class Placement {
 public:
  Placement(const char* first, Device device, std::optional<int> gpu = {})
      : first_(first), device_(device), gpu_(gpu) {}

  // Throws unless the tensor is on the same device as the earlier ones. `data` is null for an empty
  // tensor, which lies on no GPU in particular.
  void add(const Name& name, Device device, const void* data);
  void add(const Name& name, const TensorView& tensor);

  Device device() const { return device_; }
  // The GPU that holds the tensors. None is found for a CPU call, or if every tensor is empty.
  std::optional<int> gpu() const { return gpu_; }

 private:
  const char* first_;
  Device device_;
  std::optional<int> gpu_;
};

}  // namespace splitcore
