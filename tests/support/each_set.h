#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "runtime/instruction_set.h"

namespace splitcore::test {

#ifdef __x86_64__
// The instruction sets that run on the software model of their instructions, in model_sets.cpp.
std::span<const InstructionSet> modelled_sets();
#else
inline std::span<const InstructionSet> modelled_sets() { return {}; }
#endif

// A fixture that runs a test on each instruction set that this CPU has, and on each modelled set.
class OnEachSet : public testing::TestWithParam<std::string> {
 public:
  static auto all() {
    std::vector<std::string> names;
    for (const auto sets : {usable_sets(), modelled_sets()}) {
      for (const InstructionSet& set : sets) names.emplace_back(set.name);
    }
    return testing::ValuesIn(names);
  }

  static std::string name(const testing::TestParamInfo<std::string>& test) {
    std::string name = test.param;
    std::replace(name.begin(), name.end(), '-', '_');
    return name;
  }

 private:
  void SetUp() override {
    for (const InstructionSet& set : modelled_sets()) {
      if (set.name == GetParam()) return use_set(set);
    }
    use_set(GetParam());
  }
  void TearDown() override { use_set(before_); }

  const InstructionSet& before_ = active_set();
};

}  // namespace splitcore::test
