#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/check.h"
#include "core/dtype.h"
#include "core/integers.h"

namespace splitcore {
namespace {

// The set of byte offsets that some strided axes can reach: the sums of stride[i] * n[i], where
// each n[i] runs from 0 to last_index[i]. The axes are kept in order, largest stride first.
class OffsetSet {
 public:
  void add_axes(const TensorView& tensor) {
    for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
      if (tensor.shape[axis] < 2 || tensor.strides[axis] == 0) continue;
      add(std::abs(tensor.strides[axis]) * traits(tensor.dtype).bytes, tensor.shape[axis] - 1);
    }
  }

  // Returns whether the axes from `first_axis` on can reach an offset in `wanted`. It tries each
  // index of the first axis that could succeed, and recurses. If the strides are so irregular that
  // the search uses up `budget_`, it returns true, which may be wrong but is safe.
  bool meets(Range wanted, int first_axis = 0) {
    int64_t reach = 0;
    int64_t divisor = 0;
    for (int index = first_axis; index < count_; ++index) {
      reach += axes_[index].stride * axes_[index].last_index;
      divisor = std::gcd(divisor, axes_[index].stride);
    }
    wanted = intersect(wanted, {0, reach + 1});
    if (wanted.empty()) return false;
    if (first_axis == count_) return true;
    if (round_up(wanted.begin, divisor) >= wanted.end) return false;

    const auto [stride, last_index] = axes_[first_axis];
    const int64_t rest = reach - stride * last_index;
    const int64_t last = std::min(last_index, (wanted.end - 1) / stride);
    for (int64_t n = ceil_div(std::max<int64_t>(wanted.begin - rest, 0), stride); n <= last; ++n) {
      if (--budget_ < 0) return true;
      if (meets({wanted.begin - n * stride, wanted.end - n * stride}, first_axis + 1)) return true;
    }
    return false;
  }

 private:
  struct Axis {
    int64_t stride;
    int64_t last_index;
  };

  // Inserts an axis in order. Two axes with the same stride act as one longer axis.
  void add(int64_t stride, int64_t last_index) {
    Axis* const end = axes_.data() + count_;
    Axis* const place = std::find_if(axes_.data(), end, [&](Axis a) { return a.stride <= stride; });
    if (place != end && place->stride == stride) {
      place->last_index += last_index;
      return;
    }
    std::move_backward(place, end, end + 1);
    *place = {stride, last_index};
    ++count_;
  }

  std::array<Axis, size_t{2} * Dims::kMaxRank> axes_{};
  int count_ = 0;
  int budget_ = 100'000;
};

bool is_empty(const TensorView& tensor) {
  return std::ranges::find(tensor.shape, 0) != tensor.shape.end();
}

// The addresses from the tensor's lowest byte to just past its highest.
Range address_range(const TensorView& tensor) {
  const int64_t bytes = traits(tensor.dtype).bytes;
  const auto address = static_cast<int64_t>(reinterpret_cast<intptr_t>(tensor.data));
  Range range{address, address + bytes};
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * bytes;
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

bool overlap(const TensorView& a, const TensorView& b) {
  if (is_empty(a) || is_empty(b)) return false;
  const Range a_range = address_range(a);
  const Range b_range = address_range(b);
  if (intersect(a_range, b_range).empty()) return false;

  // Measure a's bytes upwards from its lowest byte, and b's downwards from its highest. The tensors
  // have a byte in common if two such distances add up to the distance between those two ends. Each
  // distance is an element's offset plus a byte's place within that element.
  OffsetSet offsets;
  offsets.add_axes(a);
  offsets.add_axes(b);
  const int64_t distance = b_range.end - 1 - a_range.begin;
  const int64_t within_elements = traits(a.dtype).bytes + traits(b.dtype).bytes - 2;
  return offsets.meets({distance - within_elements, distance + 1});
}

}  // namespace

void check_distinct_elements(const Name& name, const TensorView& output) {
  if (is_empty(output)) return;
  const Dims& shape = output.shape;
  const Dims& strides = output.strides;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] < 2) continue;
    const int64_t stride = std::abs(strides[axis]);
    int64_t inner_reach = 0;
    for (int inner = 0; inner < shape.rank(); ++inner) {
      if (inner == axis || shape[inner] < 2 || std::abs(strides[inner]) > stride) continue;
      inner_reach += (shape[inner] - 1) * std::abs(strides[inner]);
    }
    if (inner_reach >= stride) {
      fail(name, " overlaps itself, with shape ", shape, " and strides ", strides,
           "; expected memory of its own for each element");
    }
  }
}

void check_disjoint(const Name& name, const TensorView& output, const Name& other_name,
                    const TensorView& other) {
  if (overlap(output, other)) fail(name, " overlaps ", other_name, "; expected separate memory");
}

}  // namespace splitcore
