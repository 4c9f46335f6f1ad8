// Computes weights . values with dot-product instructions, and packs both operands. The
// sums run over keys, so each word holds neighbouring keys. With an integer format, each row of
// weights and each column of V has its own unit within a strip.
#pragma once

#include "attention/kernels/dot_product/product.h"
#include "attention/kernels/softmax.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

template <class Product>
struct DotAccumulate {
  using ValueFormat = typename Product::RowFormat;
  using WeightFormat = typename Product::PanelFormat;
  static constexpr int kWordKeys = kPerWord<ValueFormat>;
  static constexpr int kKeyMultiple = kWordKeys * Product::kDepthMultiple;
  static constexpr int kMostDepth = kMaxStripKeys / kWordKeys;
  // Transposed V is read in order, which suits AVX2's small register tiles. It takes longer to
  // pack, which matters only to bfloat16, whose kernels also serve blocks of one panel.
  static constexpr bool kTransposes = !Product::kTakesAnyRows || ValueFormat::kHasUnit;

  // The words that hold this many keys, with their padding.
  SPLITCORE_INLINE static int depth_for(int keys) {
    return rounded_up(keys, kKeyMultiple) / kWordKeys;
  }

  // The pitch of packed V. If it is not transposed, that is an odd number of cache lines, so that
  // the words of one column fall in different sets of L1.
  SPLITCORE_INLINE static int pitch_of(const PackedStrip& values) {
    if (kTransposes) return rounded_up(values.keys, kWordKeys * kLanes) / kWordKeys;
    return rounded_up(values.width, kMaxLanes) | kMaxLanes;
  }

  // The columns of packed V over the keys [first, first + count), as the product takes them.
  SPLITCORE_INLINE static auto columns_of(const PackedStrip& values, int first, int count) {
    const int64_t pitch = pitch_of(values);
    const int word = first / kWordKeys;
    if constexpr (kTransposes) {
      return WordRows{{reinterpret_cast<const std::byte*>(values.words + word), values.width,
                       depth_for(count), pitch * int64_t{sizeof(uint32_t)}}};
    } else {
      return InterleavedRows{values.words + word * pitch, pitch, values.width, depth_for(count)};
    }
  }

  // Packs one vector of each key into `to`, words [depth][to_pitch], and returns each lane's unit.
  // vector_of(key) reads that vector. Keys past the last count as zero.
  template <class Format, class VectorOf>
  SPLITCORE_INLINE static Vec pack_lanes(const VectorOf& vector_of, int keys, int depth,
                                         uint32_t* to, int64_t to_pitch) {
    Vec unit = splat(1);
    if constexpr (Format::kHasUnit) {
      Peak peak;
#pragma GCC unroll 4
      for (int64_t key = 0; key < keys; ++key) peak.add(magnitude(vector_of(key)));
      unit = Format::unit_for(peak.in_each_lane());
    }
    const Vec inverse_unit = 1 / unit;
    int64_t word = 0;
    for (; word < keys / kWordKeys; ++word) {
      const auto element = [&](int i) { return vector_of(word * kWordKeys + i); };
      store_as(to + word * to_pitch, pack_across<Format>(inverse_unit, element));
    }
    for (int left = keys % kWordKeys; word < depth; ++word, left = 0) {
      const auto element = [&](int i) {
        return i < left ? vector_of(word * kWordKeys + i) : Vec{};
      };
      store_as(to + word * to_pitch, pack_across<Format>(inverse_unit, element));
    }
    return unit;
  }

  // Packs V, and sets each column's unit. It reads whole vectors of each row.
  template <class Elements>
  static void pack_values(const RowList& values, const PackedStrip& packed) noexcept {
    const int to_pitch = pitch_of(packed);
    const std::byte* rows[kMaxStripKeys];
    for (int key = 0; key < values.count; ++key) rows[key] = values.row(key);
    for (int column = 0; column < packed.width; column += kLanes) {
      const auto vector_of = [&](int64_t key) {
        return Elements::read(rows[key] + bytes_before<Elements>(column));
      };
      const auto pack = [&](int depth, uint32_t* words, int words_pitch) {
        store(packed.units + column,
              pack_lanes<ValueFormat>(vector_of, values.count, depth, words, words_pitch));
      };
      if constexpr (kTransposes) {
        uint32_t words[kMostDepth][kLanes];
        pack(to_pitch, words[0], kLanes);
        for (int word = 0; word < to_pitch; word += kLanes) {
          Vec square[kLanes];
          SPLITCORE_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = load_as<Vec>(words[word + i]);
          transpose(square);
          SPLITCORE_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            store_as(packed.words + (column + i) * to_pitch + word, square[i]);
          }
        }
      } else {
        pack(depth_for(packed.keys), packed.words + column, to_pitch);
      }
    }
  }

  // Packs bfloat16 V by interleaving pairs of keys. Its rows must be at least two vectors wide.
  static void interleave_values(const RowList& list, const PackedStrip& packed) noexcept {
    const RowList values = list;  // A local copy, which no store can alias.
    const int pitch = pitch_of(packed);
    const int64_t last = values.width - 2 * kLanes;
    uint32_t* to = packed.words;
    for (int key = 0; key < 2 * depth_for(values.count); key += 2, to += pitch) {
      // The last key repeats to fill the padding, whose weights are zero.
      const std::byte* const first = values.row(smaller(key, values.count - 1));
      const std::byte* const second = values.row(smaller(key + 1, values.count - 1));
      const auto pack_from = [&](int64_t column) {
        const auto a = load_as<TwoBits16Vec>(first + column * sizeof(uint16_t));
        const auto b = load_as<TwoBits16Vec>(second + column * sizeof(uint16_t));
        store_as(to + column, shuffle(a, b, [](int at) { return at / 2 + at % 2 * 2 * kLanes; }));
        store_as(to + column + kLanes,
                 shuffle(a, b, [](int at) { return kLanes + at / 2 + at % 2 * 2 * kLanes; }));
      };
      // The last loads are moved back to end with the rows, and overwrite all but the padding.
      store_as(to + rounded_up(values.width, kLanes) - kLanes, Vec{});
      for (int64_t column = 0; column < last; column += 2 * kLanes) pack_from(column);
      pack_from(last);
    }
  }

  // Does the work of `accumulate`, with weights that are packed as words [depth][kRows].
  template <int kVectors>
  [[gnu::noinline]] static void add_products(const uint32_t* weights, const Vec* row_units,
                                             const PackedStrip& values, int first, int count,
                                             const Lookahead& ahead, const float* rescale,
                                             float* accumulator) noexcept {
    const float* const column_units = values.units;
    Product::template multiply<kVectors>(
        columns_of(values, first, count), weights,
        ahead, [&](int64_t column, int v, Vec sums) __attribute__((always_inline)) {
          float* const at = accumulator + (column * kVectors + v) * kLanes;
          if constexpr (ValueFormat::kHasUnit) sums = sums * row_units[v] * column_units[column];
          store(at, multiply_add(load(at), load(rescale + v * kLanes), sums));
        });
  }

  // True if, in some row, one of the strip's 8-bit weights is over an eighth of the sum of all the
  // weights so far.
  template <int kVectors>
  SPLITCORE_INLINE static bool has_dominant_key(const Vec (&row_units)[kVectors],
                                                const PanelSoftmax& state) {
    IntVec is_dominant{};
    for (int v = 0; v < kVectors; ++v) {
      const Vec sum = load(state.sum + v * kLanes);
      is_dominant |= (sum > 0) & (row_units[v] * 255 > sum / 8);
    }
    return any(is_dominant);
  }

  // A panel's weights over one strip, packed for the product.
  template <int kVectors>
  struct PackedWeights {
    static constexpr int kRows = kVectors * kLanes;

    // Packs select(v, weights) in place of each vector of `weights`, float32 [count][kRows].
    template <class Select>
    SPLITCORE_INLINE void pack(const float* weights, int count, const Select& select) {
      for (int v = 0; v < kVectors; ++v) {
        const auto vector_of = [&](int64_t key) {
          return select(v, load(weights + key * kRows + v * kLanes));
        };
        units[v] =
            pack_lanes<WeightFormat>(vector_of, count, depth_for(count), words + v * kLanes, kRows);
      }
    }

    alignas(64) uint32_t words[kMostDepth * kRows];  // [depth][kRows]
    Vec units[kVectors];
  };

  // Does the work of `accumulate`, once all of the weights have been packed.
  //
  // Beside a dominant key, such as an attention sink, 8 bits would round most weights to zero. The
  // weights whose codes would be below 16 then get a pass of their own, with a finer unit.
  template <int kVectors>
  static void add_weights(const float* weights, PackedWeights<kVectors>& packed,
                          const PackedStrip& values, int first, int count, const Lookahead& ahead,
                          const PanelSoftmax& state, float* accumulator) noexcept {
    const auto add = [&](const Lookahead& to_prefetch, const float* rescale) {
      add_products<kVectors>(packed.words, packed.units, values, first, count, to_prefetch, rescale,
                             accumulator);
    };
    if (WeightFormat::kBits > 8 || !has_dominant_key(packed.units, state)) {
      add(ahead, state.rescale);
      return;
    }
    Vec least_large[kVectors];
    float ones[kVectors * kLanes];
    for (int v = 0; v < kVectors; ++v) {
      least_large[v] = packed.units[v] * 16;
      store(ones + v * kLanes, splat(1));
    }
    packed.pack(weights, count, [&](int v, Vec all) { return all < least_large[v] ? Vec{} : all; });
    add(ahead, state.rescale);
    packed.pack(weights, count, [&](int v, Vec all) { return all < least_large[v] ? all : Vec{}; });
    add({}, ones);
  }

  // Computes accumulator = accumulator * state.rescale + weights . values, over the keys
  // [first, first + count) of the strip. `first` must be a multiple of kKeyMultiple. `weights` is
  // float32 [count][kRows], and is packed here. The accumulator has PrefillPanel's layout.
  template <int kVectors>
  static void accumulate(const float* weights, const PackedStrip& values, int first, int count,
                         const Lookahead& ahead, const PanelSoftmax& state,
                         float* accumulator) noexcept {
    PackedWeights<kVectors> packed;
    packed.pack(weights, count, [](int /*v*/, Vec all) { return all; });
    add_weights(weights, packed, values, first, count, ahead, state, accumulator);
  }

  // Sets the words that follow those of `count` keys to zero, as far as the product reads them.
  template <int kRows>
  SPLITCORE_INLINE static void pad_words(int count, void* words) {
    const int used = (count + kWordKeys - 1) / kWordKeys;
    for (int i = used * kRows; i < depth_for(count) * kRows; i += kLanes) {
      store_as(static_cast<uint32_t*>(words) + i, BitsVec{});
    }
  }

  // Runs the softmax and then `accumulate`. The weights are packed straight from their registers.
  //
  // bfloat16 weights take half the room of their scores, and overwrite scores that have been read.
  template <int kVectors>
  static void weigh_and_accumulate(float* scores, const float* maxima, const PackedStrip& values,
                                   int first, int count, const Lookahead& ahead,
                                   PanelSoftmax& state, float* accumulator) noexcept
      requires(!WeightFormat::kHasUnit) {
    constexpr int kRows = kVectors * kLanes;
    const StripScores<kRows> strip(scores, count, maxima);
    for (int row = 0; row < kRows; row += kLanes) {
      const auto put = [=]<int kKeys>(int64_t key, const Vec(&weights)[kKeys])
          __attribute__((always_inline)) {
        SPLITCORE_UNROLL
        for (int i = 0; i < kKeys; i += 2) {
          store(scores + (key + i) * (kRows / 2) + row,
                from_bits(bits_of(weights[i]) >> 16 | bits_of(weights[i + 1])));
        }
      };
      strip.template weigh<RoundedWeights>(row, state, put);
    }
    pad_words<kRows>(count, scores);
    add_products<kVectors>(reinterpret_cast<const uint32_t*>(scores), nullptr, values, first, count,
                           ahead, state.rescale, accumulator);
  }

  // Integer weights need a unit, which follows from each row's greatest score. They are also kept
  // as floats, in case `add_weights` must pack them again.
  template <int kVectors>
  static void weigh_and_accumulate(float* scores, const float* maxima, const PackedStrip& values,
                                   int first, int count, const Lookahead& ahead,
                                   PanelSoftmax& state,
                                   float* accumulator) noexcept requires WeightFormat::kHasUnit {
    constexpr int kRows = kVectors * kLanes;
    const StripScores<kRows> strip(scores, count, maxima);
    PackedWeights<kVectors> packed;
    for (int row = 0; row < kRows; row += kLanes) {
      const Vec top = strip.maxima(row);
      const Vec top_weight = ExactWeights(maximum(top, load(state.max + row))).rescale_from(top);
      packed.units[row / kLanes] = WeightFormat::unit_for(top_weight);
      const Vec inverse_unit = 1 / packed.units[row / kLanes];
      const auto put = [&]<int kKeys>(int64_t key, const Vec(&weights)[kKeys])
          __attribute__((always_inline)) {
        strip.replace(key, row, weights);
        SPLITCORE_UNROLL
        for (int i = 0; i < kKeys; i += kWordKeys) {
          store_as(packed.words + (key + i) * (kRows / kWordKeys) + row,
                   pack_across<WeightFormat>(inverse_unit, [&](int j) { return weights[i + j]; }));
        }
      };
      strip.template weigh<ExactWeights>(row, state, put);
    }
    pad_words<kRows>(count, packed.words);
    add_weights(scores, packed, values, first, count, ahead, state, accumulator);
  }
};

}  // namespace
}  // namespace splitcore
