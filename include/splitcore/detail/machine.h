// Not public: hooks for the binding, the tests and the benchmarks.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace splitcore::detail {

const char* version();

/// Switches later calls and plans to one of `info().isas`.
void use_isa(std::string_view name);

/// Sends later GPU calls to another build of the kernels, such as the tests' model. Null undoes it.
void use_cuda_backend(const void* backend);

/// Keeps all threads busy with multiply-adds for a few milliseconds; returns the operations done.
double run_multiply_adds();

/// Reads `memory` once with all threads, as fast as they can.
void read_memory(std::span<const std::byte> memory);

}  // namespace splitcore::detail
