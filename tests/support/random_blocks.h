#pragma once

#include <optional>

#include "core/integers.h"
#include "support/random.h"
#include "support/tensor.h"

namespace splitcore::test {

// A random block mask, or none.
class RandomBlocks {
 public:
  // Gives `mask` some blocks for scores of `shape`: [batch, q_heads, queries, keys].
  void draw(Random& random, const Dims& shape, int64_t kv_heads, Mask& mask) {
    const auto draw_size = [&] { return random.pick<int64_t>({1, 5, 16, 32, 48, 64, 80, 128}); };
    size_ = {draw_size(), draw_size()};
    q_heads_ = shape[1];
    Tensor& blocks = blocks_.emplace(
        DType::kBool,
        Dims{random.pick<int64_t>({1, shape[0]}), random.pick<int64_t>({1, kv_heads, q_heads_}),
             ceil_div(shape[2], size_.queries), ceil_div(shape[3], size_.keys)});
    const int64_t kept_of_ten = random.pick<int64_t>({2, 5, 9});
    for (bool& kept : blocks.all<bool>()) kept = random.between(1, 10) <= kept_of_ten;
    mask.blocks = blocks.view();
    mask.block_size = size_;
  }

  // Whether the blocks keep a key for query i of head h of sequence b.
  bool keep(int64_t b, int64_t h, int64_t i, int64_t key) const {
    if (!blocks_) return true;
    const Dims& shape = blocks_->shape();
    return blocks_->row<bool>(b % shape[0], h * shape[1] / q_heads_,
                              i / size_.queries)[key / size_.keys];
  }

 private:
  mutable std::optional<Tensor> blocks_;  // `Tensor::row` is not const.
  BlockSize size_;
  int64_t q_heads_ = 1;
};

}  // namespace splitcore::test
