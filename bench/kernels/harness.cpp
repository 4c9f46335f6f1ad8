#include "harness.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <vector>

#include "inspect/probe_table.h"
#include "runtime/arena.h"
#include "runtime/float_mode.h"

namespace splitcore::bench {
namespace {

struct EncodingTraits {
  const char* name;
  int bits;
};

constexpr std::array<EncodingTraits, kEncodings> kEncodingTraits{{
    {"float32", 32},
    {"float16", 16},
    {"bfloat16", 16},
    {"float64", 64},
    {"bool", 8},
    {"int8", 8},
    {"e4m3", 8},
    {"e5m2", 8},
    {"e8m0", 8},
    {"int4", 8},
    {"e2m1", 8},
    {"int4_pairs", 4},
    {"e2m1_pairs", 4},
}};

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The best rate of many short runs, each of which does `amount` of something.
double best_rate(double amount, const std::function<void()>& work) {
  double rate = 0;
  for (int run = 0; run < 50; ++run) rate = std::max(rate, amount / seconds_of(work));
  return rate;
}

// The core's real clock rate, which its time-stamp counter does not follow. Each addition depends
// on the one before, and so takes one cycle.
double cycles_per_second() {
  static constexpr int kRounds = 100'000;
  static constexpr int kAdditions = 16;
  static const double rate = best_rate(double{kRounds} * kAdditions, [] {
    uint64_t sum = 1;
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
      for (int addition = 0; addition < kAdditions; ++addition) {
        sum += sum;
        asm volatile("" : "+r"(sum));
      }
    }
  });
  return rate;
}

double bytes_per_second() {
  static constexpr int kCopies = 1000;
  static const double rate = [] {
    size_t bytes = 8 << 10;
    std::byte* const memory = make_bytes(2 * bytes);
    benchmark::DoNotOptimize(bytes);  // So that the library's memcpy is called, and not inlined.
    return best_rate(2.0 * kCopies * static_cast<double>(bytes), [=] {
      for (int copy = 0; copy < kCopies; ++copy) {
        std::memcpy(memory + bytes, memory, bytes);
        benchmark::ClobberMemory();
      }
    });
  }();
  return rate;
}

double multiply_adds_per_second(const InstructionSet& set) {
  static constexpr int kRounds = 100'000;
  static std::map<const ProbeKernels*, double> rates;
  double& rate = rates[set.probes];
  if (rate == 0) {
    const auto probe = [&] { return set.probes->multiply_adds(kRounds); };
    rate = best_rate(probe() / 2, probe);
  }
  return rate;
}

}  // namespace

void add(const InstructionSet& set, const std::string& name, Work work,
         std::function<void()> kernel, Around around) {
  const auto run = [&set, work, around, kernel = std::move(kernel)](benchmark::State& state) {
    const double peak_seconds = std::max(work.multiply_adds / multiply_adds_per_second(set),
                                         work.bytes / bytes_per_second());
    use_set(set.name);  // AMX needs the system's permission.
    const ScopedFloatMode mode(Subnormals::kMayFlush);
    around.before();
    const double all_calls = seconds_of([&] {
      while (state.KeepRunning()) kernel();
    });
    around.after();
    const double seconds = all_calls / static_cast<double>(state.iterations());
    state.counters["cycles"] = seconds * cycles_per_second();
    state.counters["peak_cycles"] = peak_seconds * cycles_per_second();
    state.counters["of_peak"] = 100 * peak_seconds / seconds;
  };
  benchmark::RegisterBenchmark((set.name + ("/" + name)).c_str(), run);
}

std::byte* make_bytes(size_t count) {
  static std::deque<std::vector<uint32_t>> buffers;
  static std::mt19937 random;
  std::vector<uint32_t>& words =
      buffers.emplace_back((count + kCacheLineBytes) / sizeof(uint32_t) + 1);
  for (uint32_t& word : words) word = (random() & 0x80378037) | 0x3F003F00;
  return Arena(reinterpret_cast<std::byte*>(words.data())).take<std::byte>(0);
}

float* make_floats(size_t count) {
  return reinterpret_cast<float*>(make_bytes(count * sizeof(float)));
}

const char* name_of(Encoding encoding) { return kEncodingTraits[encoding].name; }

int element_stride(Encoding encoding) { return std::max(kEncodingTraits[encoding].bits / 8, 1); }

RowList make_rows(Encoding encoding, int count, int width) {
  const int64_t row_bytes = width * kEncodingTraits[encoding].bits / 8;
  return {make_bytes(count * row_bytes), count, width, row_bytes};
}

}  // namespace splitcore::bench
