// Binds the mask arithmetic of ring attention, which computes the score matrix of a long sequence
// in rectangles: one range of queries against one range of keys at a time.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention/call/check_problem.h"
#include "attention_options.h"
#include "bindings.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;
using Interval = std::pair<int64_t, int64_t>;  // Half-open.

// A mask's band in each sequence of a batch. All of the sequences have the same lengths.
class Bands {
 public:
  Bands(const BorrowedMask& mask, int64_t batch, int64_t queries, int64_t keys) {
    check_band(mask.mask, batch);
    for (int64_t index = 0; index < batch; ++index)
      bands_.emplace_back(mask.mask, index, queries, keys);
  }

  // Returns the shortest range within `keys` that holds every key there that one of `queries` sees,
  // in any sequence. It is (0, 0) if they see none.
  Interval visible(Interval queries, Interval keys) const {
    const Range rows{queries.first, queries.second};
    Range seen;
    if (rows.empty()) return {};
    for (const Band& band : bands_) {
      seen = hull(seen, band.coverage(rows).by_any.trim({keys.first, keys.second}));
    }
    return seen.empty() ? Interval{} : Interval{seen.begin, seen.end};
  }

  // Returns the mask of the rectangle that begins at this query and this key, when that is run as a
  // call of its own. The three lists are each sequence's left, right and prefix, for a mask that is
  // aligned at the top left.
  std::tuple<Integers, Integers, Integers> block_mask(int64_t first_query,
                                                      int64_t first_key) const {
    std::tuple<Integers, Integers, Integers> fields;
    auto& [left, right, prefix] = fields;
    for (const Band& band : bands_) {
      const BandRule rule = band.rule_of_block(first_query, first_key);
      left.push_back(rule.left);
      right.push_back(rule.right);
      prefix.push_back(rule.prefix);
    }
    return fields;
  }

 private:
  std::vector<Band> bands_;
};

}  // namespace

void bind_bands(nb::module_& module) {
  nb::class_<Bands>(module, "Bands")
      .def(nb::init<const BorrowedMask&, int64_t, int64_t, int64_t>(), "mask"_a, "batch"_a,
           "queries"_a, "keys"_a)
      .def("visible", &Bands::visible, "queries"_a, "keys"_a)
      .def("block_mask", &Bands::block_mask, "first_query"_a, "first_key"_a);
}

}  // namespace splitcore::binding
