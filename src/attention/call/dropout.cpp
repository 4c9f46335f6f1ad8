#include "attention/call/dropout.h"

#include "core/check.h"

namespace splitcore {

std::optional<CheckedDropout> check_dropout(const Dropout& dropout, Device device) {
  const double probability = dropout.probability;
  if (probability == 0) return std::nullopt;
  if (!(probability > 0 && probability < 1)) {
    fail("dropout is ", probability, "; expected at least 0 and below 1");
  }
  if (device != Device::kCpu) fail("dropout is ", probability, " on a GPU; expected 0 there");
  if (!dropout.seed) fail("dropout is ", probability, " with no seed; expected a seed");
  return CheckedDropout{*dropout.seed, static_cast<uint32_t>(probability * 0x1p32),
                        static_cast<float>(1 / (1 - probability))};
}

}  // namespace splitcore
