#pragma once

#include <stdexcept>

namespace splitcore {

/// Thrown for bad input, before anything is written.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// Thrown when an argument has the wrong element type.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// Thrown when CUDA reports an error, or when the GPU is too old.
class CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace splitcore
