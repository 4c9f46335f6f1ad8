// Prints the instruction sets that the tests run on this CPU, the default first.
#include <iostream>

#include "support/each_set.h"

namespace {

void print(const char* heading, std::span<const splitcore::InstructionSet> sets) {
  if (sets.empty()) return;
  std::cout << heading;
  for (const splitcore::InstructionSet& set : sets) std::cout << ' ' << set.name;
  std::cout << '\n';
}

}  // namespace

int main() {
  print("Sets that run natively:", splitcore::usable_sets());
  print("Sets that run on the software model:", splitcore::test::modelled_sets());
}
