#pragma once

#include <span>

#include "attention/cpu/kv_cursor.h"
#include "rows/encoding.h"
#include "rows/row_reader.h"

namespace splitcore {

// How a driver's kernels read the rows of one operand.
struct Reading {
  // True if the kernels take the rows in their stored encoding. Dense rows are then read in place,
  // and others are gathered into a dense copy. Otherwise the rows are staged: converted to float32.
  bool as_stored = false;
  // How many scales of each key are kept apart from its codes: one for the whole key, or one for
  // each MX block. With 0, staged rows hold values, and stored rows come without any scales.
  int scales_apart = 0;
};

// The current strip of K, of V or of the keys of `qk_extra`, for one head at a time. Rows and
// scales are converted only when a panel first asks for them, so a strip that a mask hides costs
// nothing.
class OperandStrip {
 public:
  // What a kernel needs for some of the strip's keys.
  struct View {
    RowList rows;
    const float* scales;  // [key][`Reading::scales_apart`], or null.
  };

  OperandStrip(Arena& arena, const Tiling& tiling, int most_width);

  // Makes this strip copy its rows to `other`'s buffer or, if `other` is null, to its own.
  void share_buffer(const OperandStrip* other) {
    buffer_ = (other != nullptr ? other : this)->own_buffer_;
  }

  // These three choose the operand, then the strip, then the head. `source` is borrowed.
  void set_source(const StoredRows& source, Reading reading);
  void locate(const KvSpan& strip) {
    keys_ = strip.keys();
    slots_ = strip.slots;
    reader_.locate(*source_, strip.slots);
  }
  void select_head(int64_t head) {
    head_ = head;
    scales_ = nullptr;
    copy_ = Copy::kNone;
  }

  View view(Range keys) {
    const int64_t first = keys.begin - keys_.begin;
    const float* const key_scales =
        reading_.scales_apart != 0 ? scales().data() + first * reading_.scales_apart : nullptr;
    return {rows().slice(first, keys.size()), key_scales};
  }

  // The whole strip as float32 [keys][pitch]. The caller may change it, unless the kernels take the
  // rows as stored.
  float* staged() {
    if (copy_ != Copy::kStaged) stage();
    return buffer_;
  }
  // Some of those rows.
  RowList staged_rows(Range keys) {
    const RowList all{reinterpret_cast<const std::byte*>(staged()), 0, width_, pitch_bytes()};
    return all.slice(keys.begin - keys_.begin, keys.size());
  }
  // Makes one element zero for the kernels, in a copy of the strip. It may overwrite `staged`.
  void zero_element(int64_t key, int64_t column);
  // The strip's scales, if they are kept apart. The caller may change them.
  std::span<float> scales() {
    if (scales_ == nullptr && reading_.scales_apart != 0) scales_ = reader_.read_scales(head_);
    return {scales_, static_cast<size_t>(keys_.size() * reading_.scales_apart)};
  }

  // One scale for each column, if the head's keys all have the same. The caller may change them.
  std::span<float> column_scales() { return column_scales(keys_.begin); }
  // One scale for each column of this key, which is in the strip.
  std::span<float> column_scales(int64_t key) {
    return {reader_.read_column_scales(head_, key - keys_.begin), static_cast<size_t>(width_)};
  }
  // The first of these keys, and those after it that lie in the same MX block along the tokens.
  Range first_block(Range keys) const {
    const SlotRun run = slots_.after(static_cast<int>(keys.begin - keys_.begin)).front();
    const int64_t count = std::min<int64_t>(run.count, kMxBlock - run.first_slot % kMxBlock);
    return intersect(keys, {keys.begin, keys.begin + count});
  }

  // The encoding of the rows that `view` returns.
  Encoding encoding() const {
    return reading_.as_stored ? encoding_of(source_->data.dtype) : kFloat32Row;
  }
  bool has_mx_blocks() const { return source_->mx_axis.has_value(); }
  Range keys() const { return keys_; }
  int width() const { return width_; }
  int pitch() const { return pitch_; }

 private:
  // What the buffer holds of the current strip and head.
  enum class Copy : uint8_t { kNone, kStaged, kGathered };

  // All of the strip's rows, as the kernels take them.
  RowList rows() {
    if (reads_in_place_ && copy_ != Copy::kGathered) return reader_.stored(head_);
    return {copied_rows(), static_cast<int>(keys_.size()), width_, pitch_bytes()};
  }
  // The strip in the buffer, in the encoding that the kernels take.
  std::byte* copied_rows();
  int64_t pitch_bytes() const { return pitch_ * int64_t{sizeof(float)}; }
  void stage();

  RowReader reader_;
  float* own_buffer_;
  float* buffer_;

  const StoredRows* source_ = nullptr;
  Reading reading_;
  bool reads_in_place_ = false;
  int width_ = 0;
  int pitch_ = 0;

  Range keys_;
  SlotRuns slots_;
  int64_t head_ = 0;
  float* scales_ = nullptr;
  Copy copy_ = Copy::kNone;
};

}  // namespace splitcore
