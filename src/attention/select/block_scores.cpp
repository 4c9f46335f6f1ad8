#include "attention/select/block_scores.h"

#include <algorithm>

namespace splitcore {

BlockScores::BlockScores(Arena& arena, const SelectCall& call, const InstructionSet& set,
                         const VisiblePairs& visible)
    : call_(call),
      kernels_(*set.attention),
      visible_(visible),
      mean_(arena, call, set),
      scores_pitch_(call.columns.count()),
      query_means_(arena.take<float>(most_rows(set) * call.pitch())),
      packed_(arena.take<float>(most_rows(set) * (call.pitch() + 2 * kMaxLanes))),
      strip_(arena.take<float>(most_rows(set) * (kMaxStripKeys + kScoreSlackKeys))),
      transposed_(arena.take<float>(most_rows(set) * kMaxStripKeys)),
      scores_(
          arena.take<float>(std::min<int64_t>(most_rows(set), call.rows.count()) * scores_pitch_)) {
}

void BlockScores::compute(int64_t sequence, int64_t head, Range rows, Range columns,
                          const float* key_means) {
  const int64_t panel_index = ceil_div(rows.size(), kernels_.lanes) - 1;
  const PanelKernels& panel = kernels_.prefill[panel_index];
  const PrefillProducts& products = kernels_.float_prefill[panel_index];
  const int pitch = call_.pitch();

  std::fill_n(query_means_, panel.rows * pitch, 0);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    mean_.average(call_.attention.q, sequence, head, call_.rows.tokens_of(row),
                  visible_.seeing_queries(sequence, head),
                  query_means_ + (row - rows.begin) * pitch);
  }
  products.pack_queries(query_means_, pitch, call_.width(), call_.attention.scale, packed_);

  for (int64_t first = columns.begin; first < columns.end; first += kMaxStripKeys) {
    const auto count = static_cast<int>(std::min<int64_t>(kMaxStripKeys, columns.end - first));
    const RowList keys{reinterpret_cast<const std::byte*>(key_means + first * pitch), count,
                       call_.width(), pitch * int64_t{sizeof(float)}};
    products.score(packed_, keys, {}, /*add=*/false, strip_, /*maxima=*/nullptr);
    // Scores have the layout of an accumulator, so the same kernel transposes them.
    panel.unpack_accumulator(strip_, count, transposed_, kMaxStripKeys);
    for (int64_t row = 0; row < rows.size(); ++row) {
      std::copy_n(transposed_ + row * kMaxStripKeys, count, scores_ + row * scores_pitch_ + first);
    }
  }
}

}  // namespace splitcore
