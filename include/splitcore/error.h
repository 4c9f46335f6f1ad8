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

}  // namespace splitcore
