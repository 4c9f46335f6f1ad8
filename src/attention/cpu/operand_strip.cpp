#include "attention/cpu/operand_strip.h"

namespace splitcore {

OperandStrip::OperandStrip(Arena& arena, const Tiling& tiling, int most_width)
    : reader_(arena, *tiling.set->rows, tiling.most_strip_keys(), most_width),
      buffer_(arena.take<float>(int64_t{tiling.most_strip_keys()} * Tiling::pitch(most_width))),
      staged_(buffer_) {}

void OperandStrip::set_source(const StoredRows& source, Reading reading) {
  source_ = &source;
  reading_ = reading;
  width_ = static_cast<int>(source.data.width);
  pitch_ = Tiling::pitch(width_);
}

void OperandStrip::stage() {
  if (reading_.scales_apart != 0) {
    reader_.read_codes(head_, staged_, pitch_);
  } else {
    reader_.read_values(head_, staged_, pitch_);
  }
  is_staged_ = true;
}

}  // namespace splitcore
