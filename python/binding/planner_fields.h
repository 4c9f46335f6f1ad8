// Reads the fields of a planner's problem from a dict. `splitcore._fields` has checked their names
// and types, and the library checks their values.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "ascend/planners.h"
#include "attention_options.h"

namespace splitcore::binding {

using MaybeInteger = std::optional<int64_t>;

template <class Value = int64_t>
Value field(const nb::dict& fields, const char* name) {
  return nb::cast<Value>(fields[name]);
}

inline ascend::AscendTiles tiles_from(const nb::dict& fields) {
  return {field(fields, "tile_rows"), field(fields, "tile_keys"),
          field<std::string_view>(fields, "row_order") == "head_major"};
}

inline Cuts cuts_from(const nb::dict& fields) {
  return {field<Integers>(fields, "sizes"), field<MaybeInteger>(fields, "pieces"),
          field(fields, "axis")};
}

}  // namespace splitcore::binding
