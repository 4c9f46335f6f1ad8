#include "attention/cpu/merged_row.h"

#include <algorithm>
#include <cmath>

namespace splitcore {

void MergedRow::add(const RowResult& part) {
  if (part.state.empty()) return;
  // Start from -0, because x + -0 is x for every x, even for a zero of either sign.
  if (sum_ == 0) std::fill_n(sums_, width_, -0.0);
  const float top = std::max(max_, part.state.max);
  const auto rescale = [top](double max) { return max == top ? 1 : std::exp(max - top); };
  const double own = sum_ == 0 ? 0 : rescale(max_);
  const double other = rescale(part.state.max);
  const double weight = part.state.sum * other;
  kernels_->add_to_doubles(sums_, own, part.values, part.factor, weight, width_);
  max_ = top;
  sum_ = sum_ * own + weight;
  residue_ = residue_ * own + part.state.residue * other;
}

RowResult MergedRow::result(float* values) const {
  if (sum_ == 0) {
    std::fill_n(values, width_, 0.0F);
  } else {
    kernels_->round_doubles(sums_, 1 / sum_, width_, values);
  }
  return {{{max_, static_cast<float>(sum_)}, static_cast<float>(residue_)}, values};
}

}  // namespace splitcore
