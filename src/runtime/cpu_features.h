#pragma once

namespace splitcore {

// AVX2, FMA and F16C, with the operating system's support.
bool cpu_has_avx2();

}  // namespace splitcore
