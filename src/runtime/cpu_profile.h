// The figures that tune attention to one kind of CPU: block sizes, prefetching and costs.
#pragma once

#include <cstdint>

#include "runtime/cpu_features.h"
#include "runtime/instruction_set.h"

namespace splitcore {

// Whether a group of figures was timed on the profile's CPU, or carried over from another.
enum class Evidence : bool { kEstimated, kMeasured };

// The bytes of a decode strip of K and V, divided by the size of L1. This may exceed 1, because K
// streams through and only V is read more than once.
struct DecodeStripSizes {
  double usual_of_l1;
  // With several KV heads, one head's rows of K and V may lie far apart, as in layout "bshd", and a
  // long strip of such rows is slow to read. So strips are shorter if each KV head has at most this
  // many query rows. The layout itself is not consulted, because it must not change a result's
  // bits.
  int most_few_rows;
  double few_rows_of_l1;
  // The heads of small pages go through each strip together, which is also faster with short
  // strips. These two sizes replace the others if a page is no longer than they are. The second is
  // for heads with more than `most_few_rows` rows, up to one prefill panel.
  double paged_few_rows_of_l1;
  double paged_of_l1;
  // Multiplies all four sizes for a quantised cache. Its speed is limited by instructions and not
  // by memory, and longer strips take fewer instructions for each key.
  double quantized_factor;
};

struct BlockSizes {
  Evidence evidence;
  // A sequence with at most this many rows for each KV head runs on the decode kernels.
  int most_decode_rows;
  // A lower limit for when the prefill kernels need not stage K and V as float32, because they use
  // the bfloat16 dot products or read both where they are stored.
  int most_unstaged_decode_rows;
  // Whether the float32 prefill kernels read contiguous V where it is stored. Its rows may then
  // share a few sets of L1, which costs less than a copy only if L2 is fast.
  bool prefills_from_stored_values;
  // A prefill block uses the kernels of compute="int8" if it has at least this many panels. With
  // fewer, quantising K and V costs more than it saves. It must be at least 2, because those
  // kernels serve only blocks of one KV head.
  int least_int8_panels;
  // The next three are fractions of one thread's L2 cache. The first limits a row block's queries
  // and accumulators, and the other two limit the K and V of one tile.
  double row_block_of_l2;
  double prefill_tile_of_l2;
  double decode_tile_of_l2;
  // Bounds on the rows in a block, whatever the size of L2.
  int least_block_rows;
  int most_block_rows;
  DecodeStripSizes decode_strip;
};

struct PrefetchDistances {
  Evidence evidence;
  bool into_l1;  // Whether prefetches fill L1, or only L2.
  // The most chunks that the decode driver prefetches before and after each matrix product. Without
  // them, the memory idles during the softmax.
  int chunks_between_kernels;
  // How many strips ahead of the arithmetic the decode driver prefetches.
  int decode_strips_ahead;
  // How many tiles the decode driver looks up at once. Nothing is prefetched during a lookup, so
  // fewer and longer lookups keep the memory busier. Wide heads may get fewer.
  int decode_tiles_per_lookup;
};

// The planner's cost model, in nanoseconds on one worker while all workers are busy. A cost per
// element is multiplied by the sum of the widths of K and V. bench/fit_costs.cpp fits the terms.
struct CostTerms {
  Evidence evidence;
  // Costs for each visible pair of a row and a key.
  double prefill_multiply_add;  // Per element.
  double prefill_score;         // Mostly the softmax.
  double decode_multiply_add;   // Per element.
  double decode_score;
  double masked_score;  // Added in a tile that the mask cuts through.
  // Costs for each key of each KV head.
  double prefill_element;  // Converting one element to float32.
  double decode_byte;      // Reading one byte from memory.
  // Costs for each row of an item: packing its query, and writing its result.
  double item_row;
  double item_element;  // Per element.
};

struct CpuProfile {
  const char* name;
  BlockSizes blocks;
  PrefetchDistances prefetch;
  CostTerms costs;
};

// The profile that was measured on this CPU model with this vector unit, or else the estimated
// profile for any CPU with that unit.
const CpuProfile& find_profile(const CpuModel& model, VectorUnit unit);

// The same for the CPU that the process runs on.
const CpuProfile& profile_of_this_cpu(VectorUnit unit);

}  // namespace splitcore
