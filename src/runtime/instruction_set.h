// The instruction sets that this CPU can run, and the choice between them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace splitcore {

struct AttentionKernels;
struct ProbeKernels;
struct RowKernels;
struct SplitKernels;

// The vector instructions that a set is built on. An extension such as VNNI or AMX adds only dot
// products to one of these.
enum class VectorUnit : uint8_t { kPortable, kAvx2, kAvx512, kNeon };

// Every operation's kernels, compiled for one instruction set.
struct InstructionSet {
  const char* name;
  VectorUnit unit;
  const RowKernels* rows;
  const AttentionKernels* attention;
  const SplitKernels* split;
  const ProbeKernels* probes;
  // Null, or a request that the operating system must grant before the set is used.
  bool (*request_permission)() = nullptr;
};

// The sets that this CPU can run, the default first. dispatch/instruction_sets.cpp lists them.
std::span<const InstructionSet> usable_sets();

// The set that calls use: the default, unless SPLITCORE_ISA or `use_set` has named another.
const InstructionSet& active_set();

// Switches later calls and plans to one of the usable sets. Throws for any other name.
void use_set(std::string_view name);
// Switches to any set, such as the tests' software model of one. `set` must outlive its use.
void use_set(const InstructionSet& set);

}  // namespace splitcore
