// The split kernels. Each call splits 12 KiB, which fits in L1 with its outputs. The streaming
// kernels write past the caches, so memory and not L1 sets their speed.
#include <memory>
#include <vector>

#include "harness.h"
#include "split/kernels/kernel_table.h"

namespace splitcore::bench {
namespace {

constexpr int64_t kBytes = 12 << 10;
constexpr Work kCopy{.bytes = 2 * kBytes};

// A contiguous input, to be cut into equal pieces.
struct EqualPieces {
  EqualPieces(int64_t pieces, int64_t piece_bytes) : edges{0} {
    for (int64_t piece = 0; piece < pieces; ++piece) {
      edges.push_back(edges.back() + piece_bytes);
      outputs.push_back(make_bytes(kBytes / pieces));
    }
    block = {.from = make_bytes(kBytes),
             .pitch = edges.back(),
             .first_row = 0,
             .rows = kBytes / edges.back(),
             .begin = 0,
             .end = edges.back(),
             .pieces = pieces,
             .edges = edges.data(),
             .outputs = outputs.data()};
  }

  std::vector<int64_t> edges;
  std::vector<std::byte*> outputs;
  SplitBlock block{};
};

template <class Kernel>
void add_split(const InstructionSet& set, const std::string& name, int64_t pieces,
               int64_t piece_bytes, Kernel kernel) {
  const auto input = std::make_shared<EqualPieces>(pieces, piece_bytes);
  add(set,
      "split/" + name + "/pieces:" + std::to_string(pieces) +
          "/bytes:" + std::to_string(piece_bytes),
      kCopy, [=] { kernel(input->block); });
}

}  // namespace

void add_split_kernels(const InstructionSet& set) {
  const SplitKernels& kernels = *set.split;
  add_split(set, "copy_rows", 3, 1024, kernels.copy_rows);
  add_split(set, "stream_rows", 3, 1024, kernels.stream_rows);
  add_split(set, "copy_tile", 4, 24, kernels.copy_tile);
  for (int pieces = 2; pieces <= kMaxShuffledPieces; ++pieces) {
    for (int size = 0; size < kShuffledSizes; ++size) {
      add_split(set, "shuffle", pieces, 1 << size, kernels.shuffle[pieces - 2][size]);
    }
  }
  if (kernels.stream_tiles != nullptr) {
    add_split(set, "stream_tiles", 4, 24, kernels.stream_tiles);
    add_split(set, "stream_shuffled", 3, 4, [&kernels](const SplitBlock& block) {
      kernels.stream_shuffled(block, kernels.shuffle[1][2]);
    });
  }

  // A transpose of float32 elements.
  constexpr int64_t kRows = 48;
  constexpr int64_t kColumns = kBytes / kRows / 4;
  const std::byte* const from = make_bytes(kBytes);
  std::byte* const to = make_bytes(kBytes);
  add(set, "split/copy_grid", kCopy, [=, &kernels] {
    kernels.copy_grid(from, to, {kRows, 4, 4 * kColumns}, {kColumns, 4 * kRows, 4}, 4);
  });
}

}  // namespace splitcore::bench
