// Functions that run all threads at the machine's peak arithmetic rate or memory bandwidth, for
// `splitcore bench` to time. They use the CPU's default instruction set, whichever set is active.
#pragma once

#include <cstddef>
#include <span>

namespace splitcore {

// Keeps all threads busy with multiply-adds for a few milliseconds. Returns the number of
// floating-point operations done.
double run_multiply_adds();
// The same with the bfloat16 dot product of AVX-512 or NEON. Returns 0 if the CPU has none.
double run_bfloat16_dots();

// Reads `memory` once, divided evenly among all threads.
void read_memory(std::span<const std::byte> memory);

}  // namespace splitcore
