// Runs a kernel's threads as fibers. Thread blocks run one after another. Within one, each warp
// runs as far ahead of the others as the barriers allow, in an order that changes at every barrier,
// so that a missing barrier shows in the results.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace splitcore::model {

inline constexpr int kLanes = 32;

// The source line of a barrier or a warp-wide instruction. Threads that wait for each other must
// all be at the same one.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}

  const char* file;
  int line;
};

// Prints a message and aborts. The model calls it when a kernel breaks one of its rules.
[[noreturn]] void fault(const char* what, Site site = {});

// Runs `kernel` in every thread of a grid. Each thread block's shared memory starts filled with a
// pattern that is NaN in every float format.
void run_grid(int blocks, int threads, size_t shared_bytes, const std::function<void()>& kernel);

int thread_index();
int block_index();
int block_count();
std::byte* shared_memory();
bool is_shared(const void* address, size_t bytes);

// Waits for the whole thread block, and returns true if any of its threads voted true.
bool barrier(bool vote, Site site);

// Waits for the whole warp. `execute` then runs once, on every lane's operands.
using WarpInstruction = void (*)(std::span<void* const, kLanes> operands);
void meet_warp(WarpInstruction execute, void* operands, Site site);

// Models cp.async. The target holds NaN until the thread that started the copy waits for it.
void copy_async(void* to, const void* from, size_t bytes);
void wait_for_copies();

}  // namespace splitcore::model
