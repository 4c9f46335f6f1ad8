// Registers kernels with Google Benchmark, and reports their times in cycles against a peak.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "rows/kernel_table.h"
#include "runtime/instruction_set.h"

namespace splitcore::bench {

// The work of one kernel call. Its peak is the time that the slower of the two would take alone.
struct Work {
  double multiply_adds = 0;  // At the float32 rate of the kernel's instruction set.
  double bytes = 0;          // Read and written, at the rate of a memcpy within L1.
};

// Functions to call before and after the timed loop.
struct Around {
  void (*before)() = [] {};
  void (*after)() = [] {};
};

// Adds a benchmark named SET/NAME, which calls `kernel` over and over on one thread.
void add(const InstructionSet& set, const std::string& name, Work work,
         std::function<void()> kernel, Around around = {});

// Memory that lives until the program ends, aligned to a cache line. Its bits are small, finite
// numbers in every encoding.
std::byte* make_bytes(size_t count);
float* make_floats(size_t count);

const char* name_of(Encoding encoding);
// `count` dense rows of an encoding.
RowList make_rows(Encoding encoding, int count, int width);
// The bytes from one element of a dense row to the next, or to the next pair of 4-bit elements.
int element_stride(Encoding encoding);
inline double bytes_of(const RowList& rows) {
  return static_cast<double>(rows.count * rows.stride_bytes);
}

// Each of these adds every entry of one of the set's kernel tables.
void add_attention_kernels(const InstructionSet& set);
void add_row_kernels(const InstructionSet& set);
void add_split_kernels(const InstructionSet& set);

}  // namespace splitcore::bench
