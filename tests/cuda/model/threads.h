// A grid of threads, as fibers. Blocks run one after another. Within one, each warp runs as far
// ahead of the others as the barriers let it, in an order that changes at every barrier, so a
// missing barrier shows in the results.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace splitcore::model {

inline constexpr int kLanes = 32;

// The line that an instruction stands on. Threads that meet must come from the same one.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}

  const char* file;
  int line;
};

// Ends the program, for what is undefined on a GPU.
[[noreturn]] void fault(const char* what, Site site = {});

// Shared memory starts as NaN in every float format.
void run_grid(int blocks, int threads, size_t shared_bytes, const std::function<void()>& kernel);

int thread_index();
int block_index();
int block_count();
std::byte* shared_memory();
bool is_shared(const void* address, size_t bytes);

// Whether any of the block's threads voted true.
bool barrier(bool vote, Site site);

// Waits for the whole warp. `execute` then runs once, on every lane's operands.
using WarpInstruction = void (*)(std::span<void* const, kLanes> operands);
void meet_warp(WarpInstruction execute, void* operands, Site site);

// The target holds NaN from the start of a copy until its own thread waits for it.
void copy_async(void* to, const void* from, size_t bytes);
void wait_for_copies();

}  // namespace splitcore::model
