// The two kernels of `split`: a direct one and a tiled one. Each is compiled for every `Unit`, the
// type of 1 to 16 bytes that a thread copies at once.
#include "runtime/cuda/launch.h"
#include "runtime/cuda/vectors.h"
#include "runtime/cuda/warp.h"
#include "split/cuda/split_job.h"
#include "split/cuda/start.h"

namespace splitcore::cuda {
namespace {

// True for the pieces that end at or before `column`. This is not a lambda, because nvcc 13.0 does
// not let a host-and-device function such as `partition_point` call a lambda from device code.
struct EndsBy {
  const SplitPiece* pieces;
  int64_t column;

  SPLITCORE_HOST_DEVICE bool operator()(int64_t piece) const {
    return pieces[piece + 1].edge <= column;
  }
};

// The piece that holds this byte of a row.
SPLITCORE_DEVICE const SplitPiece* piece_at(const SplitJob& job, int64_t column) {
  const SplitPiece* const pieces = job.many != nullptr ? job.many : job.few;
  return pieces + partition_point({0, job.pieces - 1}, EndsBy{pieces, column});
}

SPLITCORE_DEVICE std::byte* target_in(const SplitPiece* piece, int64_t row, int64_t column) {
  return piece->out + row * (piece[1].edge - piece->edge) + (column - piece->edge);
}

SPLITCORE_DEVICE const std::byte* source_of(const SplitJob& job, int64_t row, int64_t column) {
  if (!job.has_dense_rows) {
    column = job.column_axes.offset_bytes(column / job.element_bytes) + column % job.element_bytes;
  }
  return job.x + job.row_axes.offset_bytes(row) + column;
}

// The direct kernel. Each thread copies units straight from the input to their pieces: 16 bytes of
// a wide piece, or a unit of a small or strided input. It starts several loads before it stores any
// of them.
template <class Unit>
SPLITCORE_KERNEL(kBlockThreads, 1)
void split_directly(SPLITCORE_ARGUMENT SplitJob job) {
  constexpr int64_t kStrideBytes = kBlockThreads * sizeof(Unit);
  constexpr int64_t kBlockBytes = kSplitUnitsPerThread * kStrideBytes;
  const int64_t bytes = job.rows * job.row_bytes;
  for (int64_t first = block_index() * kBlockBytes + thread_index() * sizeof(Unit); first < bytes;
       first += block_count() * kBlockBytes) {
    Unit units[kSplitUnitsPerThread] = {};
    std::byte* targets[kSplitUnitsPerThread] = {};
    SPLITCORE_UNROLL
    for (int index = 0; index < kSplitUnitsPerThread; ++index) {
      const int64_t byte = first + index * kStrideBytes;
      if (byte >= bytes) break;
      const int64_t row = byte / job.row_bytes;
      const int64_t column = byte - row * job.row_bytes;
      units[index] = load<Unit>(source_of(job, row, column));
      targets[index] = target_in(piece_at(job, column), row, column);
    }
    SPLITCORE_UNROLL
    for (int index = 0; index < kSplitUnitsPerThread; ++index) {
      if (targets[index] != nullptr) store(targets[index], units[index]);
    }
  }
}

// Calls visit(row, byte) for this thread's units of a rectangle. Neighbouring threads take
// neighbouring units, row by row.
template <class Unit, class Visit>
SPLITCORE_DEVICE void for_each_unit(int rows, int row_bytes, const Visit& visit) {
  const int units = row_bytes / static_cast<int>(sizeof(Unit));
  const int row_advance = kBlockThreads / units;
  const int unit_advance = kBlockThreads % units;
  for (int row = thread_index() / units, unit = thread_index() % units; row < rows;) {
    visit(row, unit * static_cast<int>(sizeof(Unit)));
    unit += unit_advance;
    row += row_advance + (unit >= units ? 1 : 0);
    unit -= unit >= units ? units : 0;
  }
}

// A rectangle of the input in shared memory. It is read along the input's rows and written piece by
// piece, so both sides touch neighbouring addresses, however narrow the pieces are.
template <class Unit>
class SplitTile {
  // The rows are padded in words, which are at least as wide as a bank of shared memory.
  using Word = std::conditional_t<(sizeof(Unit) < sizeof(uint32_t)), uint32_t, Unit>;
  static constexpr int kWordBytes = sizeof(Word);

 public:
  static constexpr size_t kBytes = kSplitTileBytes + kSplitTileRows * 2 * kWordBytes;

  SPLITCORE_DEVICE SplitTile(const SplitJob& job, int64_t index)
      : job_(job),
        first_row_(index / job.tiles_across() * job.tile_rows),
        first_column_(index % job.tiles_across() * job.tile_bytes),
        rows_(static_cast<int>(smaller<int64_t>(job.tile_rows, job.rows - first_row_))),
        row_bytes_(
            static_cast<int>(smaller<int64_t>(job.tile_bytes, job.row_bytes - first_column_))),
        // The pitch is an odd number of words, which spreads a column over the banks.
        pitch_((ceil_div(job.tile_bytes, kWordBytes) | 1) * kWordBytes) {}

  SPLITCORE_DEVICE void read() const {
    if (!job_.loads_vectors) {
      for_each_unit<Unit>(rows_, row_bytes_, [&](int row, int byte) {
        store(at(row, byte), load<Unit>(source(row, byte)));
      });
      return;
    }
    constexpr int kVectorWords = sizeof(Chunk) / kWordBytes;
    using Words = Vector<Word, kVectorWords>;
    for_each_unit<Words>(rows_, row_bytes_, [&](int row, int byte) {
      const auto words = load<Words>(source(row, byte));
      SPLITCORE_UNROLL
      for (int index = 0; index < kVectorWords; ++index) {
        store(at(row, byte + index * kWordBytes), words.at[index]);
      }
    });
  }

  SPLITCORE_DEVICE void write() const {
    const Range columns{first_column_, first_column_ + row_bytes_};
    for (const SplitPiece* piece = piece_at(job_, columns.begin); piece->edge < columns.end;
         ++piece) {
      const Range own = intersect(columns, {piece->edge, piece[1].edge});
      std::byte* const to = target_in(piece, first_row_, own.begin);
      const int64_t to_pitch = piece[1].edge - piece->edge;
      const auto first = static_cast<int>(own.begin - columns.begin);
      for_each_unit<Unit>(rows_, static_cast<int>(own.size()), [&](int row, int byte) {
        store(to + row * to_pitch + byte, load<Unit>(at(row, first + byte)));
      });
    }
  }

 private:
  SPLITCORE_DEVICE std::byte* at(int row, int byte) const {
    return shared_memory() + row * pitch_ + byte;
  }
  SPLITCORE_DEVICE const std::byte* source(int row, int byte) const {
    return job_.x + job_.row_axes.offset_bytes(first_row_ + row) + first_column_ + byte;
  }

  const SplitJob& job_;
  int64_t first_row_;
  int64_t first_column_;
  int rows_;
  int row_bytes_;
  int pitch_;
};

template <class Unit>
SPLITCORE_KERNEL(kBlockThreads, 1)
void split_by_tiles(SPLITCORE_ARGUMENT SplitJob job) {
  for (int64_t index = block_index(); index < job.tiles(); index += block_count()) {
    const SplitTile<Unit> tile(job, index);
    tile.read();
    barrier();
    tile.write();
    barrier();
  }
}

template <class Unit, class... Wider>
void start_with_unit(Launch launch, const SplitJob& job) {
  if (job.unit_bytes != sizeof(Unit)) {
    if constexpr (sizeof...(Wider) > 0) start_with_unit<Wider...>(launch, job);
  } else if (job.tile_rows > 0) {
    start_kernel<SplitTile<Unit>::kBytes>(split_by_tiles<Unit>, launch, job);
  } else {
    start_kernel(split_directly<Unit>, launch, job);
  }
}

}  // namespace

void start_split(Launch launch, const SplitJob& job) {
  start_with_unit<uint8_t, uint16_t, uint32_t, uint64_t, Chunk>(launch, job);
}

}  // namespace splitcore::cuda
