// Keeps hidden keys from changing the result of compute="int8".
//
// In that mode all the keys of a strip are rounded with one mean of K and one set of scales for V,
// so a huge value in one key costs the others their precision. A key that no row of the block sees
// must therefore be left out.
#pragma once

#include "attention/cpu/driver.h"

namespace splitcore {

// Whether a strip can hold keys that no row of its block sees. The band alone causes none, because
// strips hold only keys that the band shows to some row.
bool may_have_unseen_keys(const RunContext& run);

// How the products of one strip are taken.
enum class StripProducts : uint8_t {
  kNone,  // Not at all, because no row sees any of its keys.
  kDots,
  kFloats,
};

// Prepares the current strip for the int8 kernels, and says whether they can take it.
//
// It overwrites the staged rows of the keys that no panel sees: K with the mean of the other keys,
// and V with zeros. A key whose bias is finite but at most -10,000 for every row that sees it
// cannot be overwritten, because a row that has only such keys still attends to them. If a strip
// has both those keys and keys with a higher bias, its products are taken in float32.
StripProducts blank_unseen_keys(const RunContext& run, DriverScratch& scratch);

}  // namespace splitcore
