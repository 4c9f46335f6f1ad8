#include "threads.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <string_view>
#include <vector>

namespace splitcore::model {
namespace {

namespace context = boost::context;

constexpr size_t kStackBytes = 256 << 10;
constexpr int kUnwritten = 0xFF;

struct Copy {
  void* to;
  size_t bytes;
  std::array<std::byte, 16> data;
};

struct Thread {
  context::fiber fiber;      // Empty once the thread has ended.
  context::fiber scheduler;  // Where the running thread returns to when it waits.
  std::vector<Copy> copies;
  // What the thread is waiting at: a warp-wide `instruction`, or a barrier if that is null.
  Site site;
  bool vote = false;
  WarpInstruction instruction = nullptr;
  void* operands = nullptr;
};

// A stack allocator that gives thread `index` the same stack in every thread block.
struct KeptStack {
  context::stack_context allocate() const {
    static std::vector<std::unique_ptr<std::byte[]>> stacks(1024);
    if (!stacks.at(index)) stacks[index] = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
    context::stack_context stack;
    stack.size = kStackBytes;
    stack.sp = stacks[index].get() + kStackBytes;
    return stack;
  }
  void deallocate(context::stack_context& /*stack*/) const {}

  size_t index;
};

struct Grid {
  int blocks = 0;
  int block = 0;
  int thread = 0;
  bool any_vote = false;
  std::vector<Thread> threads;
  std::vector<std::byte> shared;
  std::minstd_rand random;
};

Grid* grid = nullptr;

Thread& running() { return grid->threads[grid->thread]; }

void suspend() {
  Thread& thread = running();
  thread.scheduler = std::move(thread.scheduler).resume();
}

// Faults unless these threads have all ended, or are all waiting at the same place.
void check_together(std::span<const Thread> threads) {
  const Thread& first = threads.front();
  for (const Thread& thread : threads) {
    if (!thread.fiber != !first.fiber) {
      fault("a thread ended while others wait for it", (thread.fiber ? thread : first).site);
    }
    const bool same_file = thread.site.file == first.site.file ||
                           std::string_view(thread.site.file) == first.site.file;
    if (thread.fiber && (thread.instruction != first.instruction ||
                         thread.site.line != first.site.line || !same_file)) {
      fault("threads that must meet wait at different places", thread.site);
    }
  }
}

// Runs a warp up to its next barrier, or to its end. Between warp-wide instructions, the lanes run
// one at a time, in ascending or descending order at random.
void run_warp(int warp) {
  const std::span lanes = std::span(grid->threads).subspan(warp * kLanes, kLanes);
  while (true) {
    const int flip = grid->random() % 2 == 0 ? 0 : kLanes - 1;
    std::array<void*, kLanes> operands{};
    for (int turn = 0; turn < kLanes; ++turn) {
      Thread& lane = lanes[turn ^ flip];
      grid->thread = warp * kLanes + (turn ^ flip);
      lane.fiber = std::move(lane.fiber).resume();
      operands[turn ^ flip] = lane.operands;
    }
    check_together(lanes);
    if (!lanes.front().fiber || lanes.front().instruction == nullptr) return;
    lanes.front().instruction(operands);
  }
}

void run_block(const std::function<void()>& kernel) {
  std::ranges::fill(grid->shared, std::byte{kUnwritten});
  for (size_t index = 0; index < grid->threads.size(); ++index) {
    grid->threads[index].fiber = {std::allocator_arg, KeptStack{index}, [&](context::fiber&& from) {
                                    running().scheduler = std::move(from);
                                    kernel();
                                    if (!running().copies.empty())
                                      fault("a copy was never waited for");
                                    return std::move(running().scheduler);
                                  }};
  }
  std::vector<int> warps(grid->threads.size() / kLanes);
  std::iota(warps.begin(), warps.end(), 0);
  while (grid->threads.front().fiber) {
    std::ranges::shuffle(warps, grid->random);
    for (const int warp : warps) run_warp(warp);
    check_together(grid->threads);
    grid->any_vote = std::ranges::any_of(grid->threads, &Thread::vote);
  }
}

}  // namespace

void fault(const char* what, Site site) {
  std::fprintf(stderr, "%s:%d: GPU model: %s\n", site.file, site.line, what);
  std::abort();
}

void run_grid(int blocks, int threads, size_t shared_bytes, const std::function<void()>& kernel) {
  if (threads % kLanes != 0) fault("a block has part of a warp");
  Grid own{blocks, 0, 0, false, std::vector<Thread>(threads), std::vector<std::byte>(shared_bytes),
           {}};
  grid = &own;
  // Thread blocks run in reverse order, to expose a kernel that relies on an earlier one having
  // run.
  for (own.block = blocks - 1; own.block >= 0; --own.block) run_block(kernel);
  grid = nullptr;
}

int thread_index() { return grid->thread; }
int block_index() { return grid->block; }
int block_count() { return grid->blocks; }
std::byte* shared_memory() { return grid->shared.data(); }

bool is_shared(const void* address, size_t bytes) {
  const auto offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_memory());
  return offset < grid->shared.size() && offset + bytes <= grid->shared.size();
}

bool barrier(bool vote, Site site) {
  Thread& thread = running();
  thread.site = site;
  thread.vote = vote;
  thread.instruction = nullptr;
  suspend();
  return grid->any_vote;
}

void meet_warp(WarpInstruction execute, void* operands, Site site) {
  Thread& thread = running();
  thread.site = site;
  thread.instruction = execute;
  thread.operands = operands;
  suspend();
}

void copy_async(void* to, const void* from, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes != 0) {
    fault("a copy is misaligned");
  }
  if (!is_shared(to, bytes) || is_shared(from, bytes)) fault("a copy is not from global to shared");
  Copy& copy = running().copies.emplace_back(Copy{to, bytes, {}});
  std::memcpy(copy.data.data(), from, bytes);
  std::memset(to, kUnwritten, bytes);
}

void wait_for_copies() {
  for (const Copy& copy : running().copies) std::memcpy(copy.to, copy.data.data(), copy.bytes);
  running().copies.clear();
}

}  // namespace splitcore::model
