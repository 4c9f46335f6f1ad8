// The entry point of attention's backward pass, which is checked, planned and run in backward/.
#include "splitcore/gradients.h"

#include "attention/backward/run_backward.h"

namespace splitcore {

void attention_backward(const Inputs& inputs, const PartialResult& result,
                        const OutputGradients& incoming, const Gradients& gradients,
                        const AttentionOptions& options) {
  run_backward(check_backward(inputs, result, incoming, gradients, options), options.executor);
}

}  // namespace splitcore
