// Causal attention over four tokens. q and k are zero, so all scores are equal, and each row of the
// result is the mean of the values up to that token.
#include <splitcore/splitcore.h>

#include <iostream>
#include <vector>

namespace sc = splitcore;

int main() {
  const std::vector<float> zeros(4, 0);
  const std::vector<float> values = {1, 2, 3, 4};
  std::vector<float> out(4);

  const sc::Dims shape = {1, 1, 4, 1};  // [batch, heads, tokens, width]
  const sc::TensorView qk(zeros.data(), sc::DType::kFloat32, shape);
  const sc::TensorView v(values.data(), sc::DType::kFloat32, shape);
  sc::attention({qk, qk, v}, {{out.data(), sc::DType::kFloat32, shape}},
                {.mask = sc::Mask::causal()});

  for (const float mean : out) std::cout << mean << '\n';
}
