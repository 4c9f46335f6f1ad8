#pragma once

#include <filesystem>
#include <optional>

namespace splitcore {

// Whole CPUs, at least 1, in the tightest cgroup quota over this process. `root` is "/" outside
// tests.
std::optional<int> cgroup_cpu_quota(const std::filesystem::path& root);

// `omp_num_threads` is that variable's text, or null.
int choose_thread_count(const char* omp_num_threads, int visible_cpus, std::optional<int> quota);

}  // namespace splitcore
