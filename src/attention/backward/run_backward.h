#pragma once

#include "attention/backward/backward_call.h"

namespace splitcore {

// Plans a checked backward pass, and runs it on the CPU.
void run_backward(const BackwardCall& call, Executor* executor);

}  // namespace splitcore
