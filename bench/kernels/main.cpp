// Times each entry of the kernel tables alone, on data in the cache. CONTRIBUTING.md says how to
// run it and how to read its columns.
#include <benchmark/benchmark.h>

#include "harness.h"
#include "runtime/cpu_profile.h"

int main(int argc, char** argv) {
  using namespace splitcore;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("CPU profile", profile_of_this_cpu(active_set().unit).name);
  for (const InstructionSet& set : usable_sets()) {
    bench::add_attention_kernels(set);
    bench::add_row_kernels(set);
    bench::add_split_kernels(set);
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
