#pragma once

#include <cstddef>
#include <vector>

namespace splitcore {

// The memory that these vectors hold.
template <class... Elements>
size_t bytes_of(const std::vector<Elements>&... vectors) {
  return ((vectors.capacity() * sizeof(Elements)) + ...);
}

}  // namespace splitcore
