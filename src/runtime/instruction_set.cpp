#include "runtime/instruction_set.h"

#include <atomic>
#include <cstdlib>
#include <string>

#include "core/check.h"

namespace splitcore {
namespace {

std::atomic<const InstructionSet*> chosen = nullptr;

// `argument` says where the name came from, for the error message.
const InstructionSet* find_usable(std::string_view argument, std::string_view name) {
  std::string names;
  for (const InstructionSet& set : usable_sets()) {
    if (name == set.name) {
      if (set.request_permission != nullptr && !set.request_permission()) {
        fail(argument, " is '", name, "', which the system refused");
      }
      return &set;
    }
    names.append(names.empty() ? "" : ", ").append(set.name);
  }
  fail(argument, " is '", name, "'; expected one that this CPU runs: ", names);
}

}  // namespace

const InstructionSet& active_set() {
  if (chosen == nullptr) {
    const char* forced = std::getenv("SPLITCORE_ISA");
    const bool is_forced = forced != nullptr && *forced != '\0';
    chosen = is_forced ? find_usable("SPLITCORE_ISA", forced) : &usable_sets().front();
  }
  return *chosen;
}

void use_set(std::string_view name) { chosen = find_usable("the instruction set", name); }

void use_set(const InstructionSet& set) { chosen = &set; }

}  // namespace splitcore
