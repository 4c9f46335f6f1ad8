#pragma once

#include <cstddef>
#include <vector>

namespace splitcore {

// The total bytes that these vectors have allocated.
template <class... Elements>
size_t bytes_of(const std::vector<Elements>&... vectors) {
  return ((vectors.capacity() * sizeof(Elements)) + ...);
}

}  // namespace splitcore
