// Loads that run all threads at the machine's limits, for `splitcore bench` to time. They use the
// CPU's default instruction set, whichever set is active.
#pragma once

#include <cstddef>
#include <span>

namespace splitcore {

// Keeps all threads busy with multiply-adds for a few milliseconds. Returns the operations done.
double run_multiply_adds();

// Reads `memory` once, shared between all threads.
void read_memory(std::span<const std::byte> memory);

}  // namespace splitcore
