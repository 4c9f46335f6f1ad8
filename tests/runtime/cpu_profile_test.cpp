#include "runtime/cpu_profile.h"

#include <gtest/gtest.h>

#include <fstream>
#include <string>

namespace splitcore {
namespace {

constexpr CpuModel kMilan{Vendor::kAmd, 0x19, 0x01};
constexpr CpuModel kGenoa{Vendor::kAmd, 0x19, 0x11};
constexpr CpuModel kTurin{Vendor::kAmd, 0x1A, 0x02};

bool is_measured(const CpuProfile& profile) {
  return profile.blocks.evidence == Evidence::kMeasured ||
         profile.prefetch.evidence == Evidence::kMeasured ||
         profile.costs.evidence == Evidence::kMeasured;
}

TEST(CpuProfile, IsMeasuredOnlyForTheModelAndUnitThatWereTimed) {
  EXPECT_STREQ(find_profile(kMilan, VectorUnit::kAvx2).name, "Zen 3, AVX2");
  EXPECT_TRUE(is_measured(find_profile(kMilan, VectorUnit::kAvx2)));
  EXPECT_STREQ(find_profile(kTurin, VectorUnit::kAvx512).name, "Zen 5, AVX-512");
  EXPECT_STREQ(find_profile(kTurin, VectorUnit::kAvx2).name, "Zen 5, AVX2");
  EXPECT_FALSE(is_measured(find_profile(kMilan, VectorUnit::kPortable)));
  EXPECT_FALSE(is_measured(find_profile(kGenoa, VectorUnit::kAvx2)));
  EXPECT_FALSE(is_measured(find_profile(kGenoa, VectorUnit::kAvx512)));
  EXPECT_FALSE(is_measured(find_profile({Vendor::kIntel, 0x19, 0x01}, VectorUnit::kAvx2)));
  EXPECT_STREQ(find_profile({}, VectorUnit::kNeon).name, "any CPU, NEON");
}

#ifdef __x86_64__
int number_in_cpuinfo(const std::string& field) {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (line.starts_with(field + "\t")) return std::stoi(line.substr(line.find(':') + 1));
  }
  return -1;
}

TEST(CpuModel, HasTheNumbersThatLinuxReports) {
  EXPECT_EQ(cpu_model().family, number_in_cpuinfo("cpu family"));
  EXPECT_EQ(cpu_model().model, number_in_cpuinfo("model"));
}
#endif

}  // namespace
}  // namespace splitcore
