// The attention kernels. Each call takes one panel through one strip.
#include <algorithm>
#include <cmath>
#include <utility>

#include "attention/cpu/tiling.h"
#include "attention/kernels/decode_table.h"
#include "harness.h"

namespace splitcore::bench {
namespace {

constexpr int kWidths[] = {64, 128};
constexpr int kPrefillKeys = 128;
constexpr int kDecodeKeys = 32;
constexpr double kFloatBytes = sizeof(float);

// The memory of one panel and one strip. A copy of it points to the same memory.
struct Buffers {
  Buffers(int rows, int keys, int width)
      : rows(rows),
        keys(keys),
        width(width),
        pitch(Tiling::pitch(std::max(width, keys))),
        staged(make_floats(int64_t{kMaxStripKeys} * pitch)),
        queries(make_floats(int64_t{rows} * (width + 2 * kMaxLanes))),
        scores(make_floats(int64_t{rows} * (keys + kScoreSlackKeys))),
        accumulator(make_floats(int64_t{rows} * width)),
        softmax(reinterpret_cast<PanelSoftmax*>(make_bytes(sizeof(PanelSoftmax)))) {
    std::ranges::fill(softmax->rescale, 0.5F);  // Keeps the accumulator from growing.
  }

  Work product() const { return {.multiply_adds = 1.0 * rows * keys * width}; }
  // For a stage that reads and writes each score, or each element of the queries.
  Work over_scores() const { return {.bytes = 2 * kFloatBytes * rows * keys}; }
  Work over_queries() const { return {.bytes = 2 * kFloatBytes * rows * width}; }

  int rows;
  int keys;
  int width;
  int pitch;
  float* staged;
  float* queries;
  float* scores;
  float* accumulator;
  PanelSoftmax* softmax;
};

// Float32 rows, as far apart as the prefill driver stages V.
RowList staged_rows(int count, int width) {
  RowList rows = make_rows(kFloat32Row, count, Tiling::pitch(width));
  rows.width = width;
  return rows;
}

// The same rows as a list of offsets, as they come from small pages.
RowList listed(RowList rows) {
  const int entries = rows.count + kRowListSlack;
  auto* const offsets = reinterpret_cast<int64_t*>(make_bytes(entries * sizeof(int64_t)));
  for (int row = 0; row < entries; ++row) {
    offsets[row] = std::min(row, rows.count - 1) * rows.stride_bytes;
  }
  rows.offsets_bytes = offsets;
  return rows;
}

// Scales that leave their operand as it is, however often a kernel applies them.
const float* make_ones(int count) {
  float* const ones = make_floats(count);
  std::fill_n(ones, count, 1.0F);
  return ones;
}

void add_query_packing(const InstructionSet& set, const std::string& name, const Buffers& b,
                       PackQueries pack) {
  const auto call = [=] { pack(b.staged, b.pitch, b.width, 0.1F, b.queries); };
  call();
  add(set, name + "/pack_queries", b.over_queries(), call);
}

// In the next two, `name` is that of the panel and the width.
void add_prefill_products(const InstructionSet& set, const std::string& name, int size, int width) {
  const PrefillProducts& products = set.attention->float_prefill[size];
  const Buffers b(set.attention->prefill[size].rows, kPrefillKeys, width);
  const RowList keys = make_rows(kFloat32Row, kPrefillKeys, width);
  const RowList values = staged_rows(kPrefillKeys, width);
  add_query_packing(set, name, b, products.pack_queries);
  add(set, name + "/score", b.product(),
      [=] { products.score(b.queries, keys, {}, false, b.scores, b.staged); });
  add(set, name + "/accumulate", b.product(),
      [=] { products.accumulate(b.scores, values, {}, *b.softmax, b.accumulator); });
}

void add_decode_products(const InstructionSet& set, const std::string& name,
                         const DecodeTable& table, int size, int width) {
  const int scale_count = (kDecodeKeys + kRowListSlack) * width / Scaling::kBlockWidth;
  const float* const scales = make_ones(scale_count);
  const auto add_products = [&](const std::string& prefix, const DecodeProducts& products,
                                const RowList& stored) {
    if (products.score == nullptr) return;
    const Buffers b(set.attention->decode[size].rows, kDecodeKeys, width);
    float* const weights = Buffers(b.rows, kDecodeKeys, width).scores;
    add_query_packing(set, prefix, b, products.pack_queries);
    for (const auto& [suffix, list] : {std::pair{"", stored}, {"/listed", listed(stored)}}) {
      const DecodeRows rows{list, scales};
      add(set, prefix + "/score" + suffix, b.product(),
          [=] { products.score(b.queries, rows, {}, false, b.scores); });
      add(set, prefix + "/accumulate" + suffix, b.product(),
          [=] { products.accumulate(weights, rows, {}, *b.softmax, b.accumulator); });
    }
  };
  for (int index = 0; index < kEncodings; ++index) {
    const auto encoding = static_cast<Encoding>(index);
    const RowList rows = make_rows(encoding, kDecodeKeys, width);
    add_products(name + "/" + name_of(encoding), table.plain[encoding][size], rows);
    add_products(name + "/mx_" + name_of(encoding), table.block_scaled[encoding][size], rows);
  }
}

// The stages between the two products, which work on the scores alone.
void add_score_stages(const InstructionSet& set, const std::string& name, const PanelKernels& panel,
                      int keys) {
  const auto add_stage = [&](const char* stage, const auto& call) {
    const Buffers b(panel.rows, keys, kMaxLanes);
    add(set, name + stage, b.over_scores(), [=] { call(b); });
  };
  add_stage("/softmax",
            [=, &panel](const Buffers& b) { panel.softmax(b.scores, keys, nullptr, *b.softmax); });
  add_stage("/rounding_softmax", [=, &panel](const Buffers& b) {
    panel.rounding_softmax(b.scores, keys, nullptr, *b.softmax);
  });
  add_stage("/add_bias",
            [=, &panel](const Buffers& b) { panel.add_bias(b.staged, b.pitch, keys, b.scores); });
  add_stage("/subtract_distances", [=, &panel, slopes = PanelSlopes{}](const Buffers& b) {
    panel.subtract_distances(slopes, keys, b.scores);
  });
  PanelWindows half_hidden{};
  std::ranges::fill(half_hidden.end, keys / 2);
  add_stage("/hide_outside",
            [=, &panel](const Buffers& b) { panel.hide_outside(half_hidden, keys, b.scores); });
  if (panel.scale_keys == nullptr) return;
  const float* const ones = make_ones(keys + kMaxLanes);
  add_stage("/scale_keys",
            [=, &panel](const Buffers& b) { panel.scale_keys(ones, keys, b.scores); });
}

void add_panel(const InstructionSet& set, int size, bool is_decode) {
  const AttentionKernels& kernels = *set.attention;
  const PanelKernels& panel = is_decode ? kernels.decode[size] : kernels.prefill[size];
  const std::string kind = is_decode ? "decode" : "prefill";
  const std::string panel_name = kind + "/rows:" + std::to_string(panel.rows);
  add_score_stages(set, panel_name, panel, is_decode ? kDecodeKeys : kPrefillKeys);
  for (const int width : kWidths) {
    const std::string name = panel_name + "/width:" + std::to_string(width);
    const Buffers b(panel.rows, kDecodeKeys, width);
    add(set, name + "/unpack_accumulator", b.over_queries(),
        [=, &panel] { panel.unpack_accumulator(b.accumulator, width, b.staged, b.pitch); });
    if (!is_decode) {
      add_prefill_products(set, name, size, width);
      continue;
    }
    const float* const ones = make_ones(width + kMaxLanes);
    add(set, name + "/scale_columns", b.over_queries(),
        [=, &panel] { panel.scale_columns(ones, width, b.accumulator); });
    for (const auto& [suffix, table] : {std::pair{"/floats", kernels.float_decode},
                                        {"/integers", kernels.integer_decode},
                                        {"/bfloat16_dots", kernels.bfloat16_decode},
                                        {"/tabled", kernels.tabled_decode}}) {
      if (table != nullptr) add_decode_products(set, name + suffix, *table, size, width);
    }
  }
}

PackedStrip make_packed_strip(int width) {
  constexpr int kSide = kMaxStripKeys + kMaxLanes;  // No less than the keys or the width.
  return {reinterpret_cast<uint32_t*>(make_floats(size_t{kSide} * kSide)), make_floats(kSide),
          make_floats(kSide), kPrefillKeys, width};
}

// Their peak is that of float32 too, so a share above 100% is their gain over any float32 kernel.
void add_dot_kernels(const InstructionSet& set, const std::string& kind, const DotKernels& dots,
                     int width) {
  const std::string name = kind + "/width:" + std::to_string(width);
  const PackedStrip keys = make_packed_strip(width);
  const PackedStrip values = make_packed_strip(width);
  for (int index = 0; index < kEncodings; ++index) {
    const auto encoding = static_cast<Encoding>(index);
    const RowList rows = make_rows(encoding, kPrefillKeys, width);
    const auto add_packing = [&](const char* stage, PackStrip pack, const PackedStrip& packed) {
      if (pack == nullptr) return;
      pack(rows, packed);
      add(set, name + stage + name_of(encoding),
          {.bytes = bytes_of(rows) + 2.0 * kPrefillKeys * width}, [=] { pack(rows, packed); });
    };
    add_packing("/pack_keys/", dots.pack_keys[encoding], keys);
    add_packing("/pack_values/", dots.pack_values[encoding], values);
  }

  for (int size = 0; size < kPrefillPanels; ++size) {
    const DotKernels::Panel& panel = dots.prefill[size];
    const Buffers b(set.attention->prefill[size].rows, kPrefillKeys, width);
    const Buffers exact(b.rows, kPrefillKeys, width);
    const std::string panel_name = name + "/rows:" + std::to_string(b.rows);
    add_query_packing(set, panel_name, b, panel.pack_queries);
    const auto add_product = [&](const char* stage, const auto& product) {
      add(set, panel_name + stage, b.product(), product, {dots.enter, dots.leave});
    };
    add_product("/score", [=, &panel] {
      panel.score(b.queries, exact.queries, keys, 0, kPrefillKeys, {}, exact.scores, exact.staged);
    });
    std::ranges::transform(b.scores, b.scores + b.rows * kPrefillKeys, b.scores,
                           [](float weight) { return std::abs(weight); });
    add_product("/accumulate", [=, &panel] {
      panel.accumulate(b.scores, values, 0, kPrefillKeys, {}, *b.softmax, b.accumulator);
    });
    add_product("/weigh_and_accumulate", [=, &panel] {
      panel.weigh_and_accumulate(exact.scores, nullptr, values, 0, kPrefillKeys, {}, *exact.softmax,
                                 exact.accumulator);
    });
  }
}

void add_vector_kernels(const InstructionSet& set) {
  constexpr int kCount = 1024;
  const VectorKernels& kernels = set.attention->vectors;
  float* const floats = make_floats(kCount);
  float* const others = make_floats(kCount);
  auto* const doubles = reinterpret_cast<double*>(make_bytes(kCount * sizeof(double)));
  const auto add_vector = [&](const char* name, double bytes_each, const auto& call) {
    add(set, std::string("vectors/") + name, {.bytes = bytes_each * kCount}, call);
  };
  add_vector("blend", 12, [=] { kernels.blend(floats, 0.5F, others, 0.5F, kCount); });
  add_vector("add_to_doubles", 20,
             [=] { kernels.add_to_doubles(doubles, 0.5, others, 1, 0.5, kCount); });
  add_vector("round_doubles", 12, [=] { kernels.round_doubles(doubles, 0.5, kCount, floats); });
  add_vector("all_finite", 4, [=] { kernels.all_finite(others, kCount); });
  add_vector("soft_cap", 8, [=] { kernels.soft_cap(30, kCount, floats); });
}

// A mask that changes no score is the slowest to classify, because all of it must be read.
void add_mask_classifiers(const InstructionSet& set) {
  constexpr int kRows = 16;
  for (int index = 0; index < kEncodings; ++index) {
    const auto encoding = static_cast<Encoding>(index);
    const auto classify = set.attention->classify_mask[encoding];
    if (classify == nullptr) continue;
    const int stride = element_stride(encoding);
    const int64_t row_bytes = int64_t{kPrefillKeys} * stride;
    std::byte* const mask = make_bytes(kRows * row_bytes);
    std::fill_n(mask, kRows * row_bytes, std::byte{encoding == kBoolRow});
    const RowList rows{mask, kRows, kPrefillKeys, row_bytes};
    add(set, std::string("classify_mask/") + name_of(encoding), {.bytes = bytes_of(rows)},
        [=] { classify(rows, stride); });
  }
}

}  // namespace

void add_attention_kernels(const InstructionSet& set) {
  const AttentionKernels& kernels = *set.attention;
  for (int size = 0; size < kPrefillPanels; ++size) add_panel(set, size, /*is_decode=*/false);
  for (int size = 0; size < kDecodePanels; ++size) add_panel(set, size, /*is_decode=*/true);
  for (const int width : kWidths) {
    if (kernels.int8 != nullptr) add_dot_kernels(set, "int8_dots", *kernels.int8, width);
    if (kernels.bfloat16 != nullptr)
      add_dot_kernels(set, "bfloat16_dots", *kernels.bfloat16, width);
  }
  add_vector_kernels(set);
  add_mask_classifiers(set);
}

}  // namespace splitcore::bench
