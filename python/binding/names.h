// Converts Python's strings and DLPack's type codes to and from the library's enumerations. An
// unknown name or code throws, and `argument` is the argument's name for that error message.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <string>
#include <string_view>

#include "core/check.h"
#include "core/dtype.h"
#include "splitcore/splitcore.h"

namespace splitcore::binding {

namespace nb = nanobind;

DType dtype_named(std::string_view text, std::string_view argument);
DType dtype_from_dlpack(nb::dlpack::dtype dtype, std::string_view argument);
nb::dlpack::dtype dlpack_dtype(DType dtype);
// Returns the name of any DLPack dtype as NumPy spells it, such as "complex64".
std::string dlpack_name(nb::dlpack::dtype dtype);

Layout layout_named(nb::handle text);
Format format_named(nb::handle text, std::string_view argument);
Compute compute_named(nb::handle text);
Per per_named(nb::handle text);
BlockAxis block_axis_named(nb::handle text);

}  // namespace splitcore::binding
