#include "attention/cpu/operand_strip.h"

#include <algorithm>

namespace splitcore {

OperandStrip::OperandStrip(Arena& arena, const Tiling& tiling, int most_width)
    : reader_(arena, *tiling.set->rows, tiling.most_strip_keys(), most_width),
      own_buffer_(arena.take<float>(int64_t{tiling.most_strip_keys()} * Tiling::pitch(most_width))),
      buffer_(own_buffer_) {}

void OperandStrip::set_source(const StoredRows& source, Reading reading) {
  source_ = &source;
  reading_ = reading;
  reads_in_place_ = reading.as_stored && source.data.has_dense_rows();
  width_ = static_cast<int>(source.data.width);
  pitch_ = Tiling::pitch(width_);
}

void OperandStrip::stage() {
  if (reading_.scales_apart != 0) {
    reader_.read_codes(head_, buffer_, pitch_);
  } else {
    reader_.read_values(head_, buffer_, pitch_);
  }
  copy_ = Copy::kStaged;
}

std::byte* OperandStrip::copied_rows() {
  if (!reading_.as_stored) return reinterpret_cast<std::byte*>(staged());
  auto* const rows = reinterpret_cast<std::byte*>(buffer_);
  if (copy_ != Copy::kGathered) reader_.gather(head_, rows, pitch_bytes());
  copy_ = Copy::kGathered;
  return rows;
}

// In every encoding, an element whose bits are all clear is zero.
void OperandStrip::zero_element(int64_t key, int64_t column) {
  std::byte* const row = copied_rows() + (key - keys_.begin) * pitch_bytes();
  const DType dtype = reading_.as_stored ? source_->data.dtype : DType::kFloat32;
  if (holds_pairs(dtype)) {
    row[column / 2] &= column % 2 == 0 ? std::byte{0xF0} : std::byte{0x0F};
  } else {
    std::fill_n(row + column * traits(dtype).bytes, traits(dtype).bytes, std::byte{0});
  }
}

}  // namespace splitcore
