// Checks of where a call's memory lies.
#pragma once

#include <optional>

#include "core/check.h"

namespace splitcore {

// For the operations that a GPU does not run.
void check_on_cpu(const Name& name, const TensorView& tensor);

// The one device that holds all of a call's tensors: that of the first.
class Placement {
 public:
  Placement(const char* first, Device device, std::optional<int> gpu = {})
      : first_(first), device_(device), gpu_(gpu) {}

  // `data` is null for an empty tensor, which lies on no GPU in particular.
  void add(const Name& name, Device device, const void* data);
  void add(const Name& name, const TensorView& tensor);

  Device device() const { return device_; }
  // None if every tensor is empty.
  std::optional<int> gpu() const { return gpu_; }

 private:
  const char* first_;
  Device device_;
  std::optional<int> gpu_;
};

}  // namespace splitcore
