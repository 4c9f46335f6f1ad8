#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "runtime/float_mode.h"
#include "runtime/host.h"

namespace splitcore {

// Lets the host end a long call early, as Python does after Ctrl-C. Each task has a `StopCheck`,
// and all of them refer to one flag. Only the task on the calling thread can ask the host whether
// to stop. That task sets the flag, and the others read it.
class StopCheck {
 public:
  // In a share that is longer than this, a task that finishes early should call `poll_while`.
  static constexpr double kLongShareNs = 1e8;

  explicit StopCheck(std::atomic<bool>& stopped)
      : stopped_(stopped), should_stop_(current_host().should_stop) {}

  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }

  // Asks the host whether to stop, at most once in each `kInterval`. Returns true if it asked,
  // whatever the answer. The drivers call this for every span of keys.
  bool poll() {
    if (should_stop_ == nullptr || ++polls_ % kPollsPerClockRead != 0 || stopped()) return false;
    const Clock::time_point now = Clock::now();
    if (!next_question_) next_question_ = now + kInterval;
    if (now < *next_question_) return false;
    const ScopedFloatMode usual_mode(Subnormals::kKeep);  // The host may run the user's code.
    if (should_stop_()) stopped_.store(true, std::memory_order_relaxed);
    next_question_ = Clock::now() + kInterval;
    return true;
  }

  // Keeps polling until no task is at work. A task that has finished early calls this, because
  // nobody would ask the host while the calling thread merely waited for the others.
  void poll_while(const std::atomic<int>& tasks_at_work) {
    while (should_stop_ != nullptr && !stopped() && tasks_at_work > 0) {
      std::this_thread::sleep_for(kNap);
      poll();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};
  static constexpr std::chrono::microseconds kNap{50};
  static constexpr unsigned kPollsPerClockRead = 16;

  std::atomic<bool>& stopped_;
  bool (*should_stop_)() noexcept;
  unsigned polls_ = 0;
  std::optional<Clock::time_point> next_question_;
};

}  // namespace splitcore
