#pragma once

#include <stdexcept>

namespace splitcore {

/// Bad input. Thrown before anything is written.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// An argument has the wrong element type.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// CUDA reported an error, or the GPU is too old.
class CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace splitcore
