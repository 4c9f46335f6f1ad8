#pragma once

#include <span>

#include "attention/cpu/kv_cursor.h"
#include "rows/encoding.h"
#include "rows/row_reader.h"

namespace splitcore {

// How a driver's kernels read the rows of one operand.
struct Reading {
  // True if the kernels read the rows where they are stored. Otherwise the rows are staged: copied
  // to a buffer as float32.
  bool in_place = false;
  // 0 if the kernels take values. Otherwise they take unscaled codes, and this many scales for each
  // key: one for the whole key, or one for each MX block.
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

  // Makes this strip stage its rows in `other`'s buffer or, if `other` is null, in its own.
  void share_buffer(const OperandStrip* other) {
    staged_ = (other != nullptr ? other : this)->buffer_;
  }

  // These three choose the operand, then the strip, then the head. `source` is borrowed.
  void set_source(const StoredRows& source, Reading reading);
  void locate(const KvSpan& strip) {
    keys_ = strip.keys();
    reader_.locate(*source_, strip.slots);
  }
  void select_head(int64_t head) {
    head_ = head;
    scales_ = nullptr;
    is_staged_ = false;
  }

  View view(Range keys) {
    const int64_t first = keys.begin - keys_.begin;
    const float* const key_scales =
        reading_.scales_apart != 0 ? scales().data() + first * reading_.scales_apart : nullptr;
    if (reading_.in_place) return {reader_.stored(head_).slice(first, keys.size()), key_scales};
    const RowList rows{reinterpret_cast<const std::byte*>(staged() + first * pitch_),
                       static_cast<int>(keys.size()), width_, pitch_ * int64_t{sizeof(float)}};
    return {rows, key_scales};
  }

  // The whole strip as float32 [keys][pitch]. The caller may change it.
  float* staged() {
    if (!is_staged_) stage();
    return staged_;
  }
  // The strip's scales, if they are kept apart. The caller may change them.
  std::span<float> scales() {
    if (scales_ == nullptr && reading_.scales_apart != 0) scales_ = reader_.read_scales(head_);
    return {scales_, static_cast<size_t>(keys_.size() * reading_.scales_apart)};
  }

  // The encoding of the rows that `view` returns.
  Encoding encoding() const {
    return reading_.in_place ? encoding_of(source_->data.dtype) : kFloat32Row;
  }
  Range keys() const { return keys_; }
  int width() const { return width_; }
  int pitch() const { return pitch_; }

 private:
  void stage();

  RowReader reader_;
  float* buffer_;
  float* staged_;

  const StoredRows* source_ = nullptr;
  Reading reading_;
  int width_ = 0;
  int pitch_ = 0;

  Range keys_;
  int64_t head_ = 0;
  float* scales_ = nullptr;
  bool is_staged_ = false;
};

}  // namespace splitcore
