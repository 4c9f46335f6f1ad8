#pragma once

#include <filesystem>
#include <optional>

namespace splitcore {

// Whole CPUs, at least 1, in the tightest cgroup quota over this process. `root` is "/" outside
// tests.
std::optional<int> cgroup_cpu_quota(const std::filesystem::path& root);

// `omp_num_threads` is that variable's text, or null.
int choose_thread_count(const char* omp_num_threads, int visible_cpus, std::optional<int> quota);

// The size of the OpenMP team that runs `threads` threads' work. `host_threads` is the size of the
// host's team on the same pool, or 0. libgomp ends and restarts threads whenever the size changes,
// so we take the host's; a team of 1 does not touch the pool. libgomp also ends the process if it
// cannot start a thread, so a team of our own is no larger than the usable CPUs.
int choose_team_size(int threads, int host_threads, int usable_cpus);

}  // namespace splitcore
