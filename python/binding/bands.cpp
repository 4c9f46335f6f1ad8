// Mask arithmetic for ring attention, which takes long sequences one block at a time.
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

// A mask's band for each sequence of a batch, all of which have the same lengths.
class Bands {
 public:
  Bands(const BorrowedMask& mask, int64_t batch, int64_t queries, int64_t keys) {
    check_band(mask.mask, batch);
    for (int64_t index = 0; index < batch; ++index)
      bands_.emplace_back(mask.mask, index, queries, keys);
  }

  // The shortest part of `keys` that holds all that these queries see of them, in any sequence.
  Interval visible(Interval queries, Interval keys) const {
    const Range rows{queries.first, queries.second};
    Range seen;
    if (rows.empty()) return {};
    for (const Band& band : bands_) {
      seen = hull(seen, band.coverage(rows).by_any.trim({keys.first, keys.second}));
    }
    return seen.empty() ? Interval{} : Interval{seen.begin, seen.end};
  }

  // Each sequence's left, right and prefix, in a top-left mask for the block that starts here.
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
