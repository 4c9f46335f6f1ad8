#pragma once

#include <string>
#include <vector>

namespace splitcore {

/// Facts about this build of the library, and about how it runs on this machine.
struct Info {
  std::string version;
  std::string isa;                ///< The instruction set in use; SPLITCORE_ISA forces one.
  std::vector<std::string> isas;  ///< The sets that are usable on this CPU, the default first.
  int threads = 0;                ///< What `get_num_threads` returns.
  bool cuda_built = false;        ///< Whether this build has the CUDA kernels.
};

/// Returns the current values of these facts.
Info info();

}  // namespace splitcore
