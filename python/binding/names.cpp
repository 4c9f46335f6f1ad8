#include "names.h"

#include <nanobind/stl/string_view.h>

#include <array>

namespace splitcore::binding {
namespace {

// DLPack's type codes.
enum Code : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kBool = 6,
  kE4M3 = 10,
  kE5M2 = 12,
  kE8M0 = 14,
  kE2M1 = 17,
};

struct KnownDType {
  DType dtype;
  nb::dlpack::dtype dlpack;  // All zero if DLPack has no such type.
};

constexpr auto kDTypes = std::to_array<KnownDType>({
    {DType::kFloat32, {kFloat, 32, 1}},
    {DType::kBFloat16, {kBFloat, 16, 1}},
    {DType::kFloat16, {kFloat, 16, 1}},
    {DType::kFloat64, {kFloat, 64, 1}},
    {DType::kBool, {kBool, 8, 1}},
    {DType::kInt32, {kInt, 32, 1}},
    {DType::kInt64, {kInt, 64, 1}},
    {DType::kUInt8, {kUInt, 8, 1}},
    {DType::kInt8, {kInt, 8, 1}},
    {DType::kFloat8E4M3, {kE4M3, 8, 1}},
    {DType::kFloat8E5M2, {kE5M2, 8, 1}},
    {DType::kFloat8E8M0, {kE8M0, 8, 1}},
    {DType::kFloat4E2M1Pair, {kE2M1, 4, 2}},
    {DType::kFloat4E2M1, {}},
    {DType::kInt4, {}},
});

// Returns the enumerator that the Python string `text` names, or throws an error that lists the
// choices. `names` must be in the order of the enumeration.
template <class Enum>
Enum choose(nb::handle text, std::string_view argument,
            std::initializer_list<std::string_view> names) {
  if (std::string_view name; nb::try_cast(text, name)) {
    const auto* const found = std::ranges::find(names, name);
    if (found != names.end()) return static_cast<Enum>(found - names.begin());
  }
  std::string choices;
  for (const std::string_view name : names) {
    choices.append(choices.empty() ? "'" : ", '").append(name).append("'");
  }
  fail(argument, " is ", nb::repr(text).c_str(), "; expected one of ", choices);
}

[[noreturn]] void refuse_dtype(std::string_view name, std::string_view argument) {
  fail<TypeError>(argument, " has dtype ", name,
                  ", which no argument takes; expected float32, float16 or bfloat16 for "
                  "values, bool for masks, and int32 or int64 for pages");
}

}  // namespace

DType dtype_named(std::string_view text, std::string_view argument) {
  const auto* const known = std::ranges::find(
      kDTypes, text, [](const KnownDType& entry) { return traits(entry.dtype).name; });
  if (known == kDTypes.end()) refuse_dtype(text, argument);
  return known->dtype;
}

DType dtype_from_dlpack(nb::dlpack::dtype dtype, std::string_view argument) {
  const auto* const known = std::ranges::find(kDTypes, dtype, &KnownDType::dlpack);
  if (known == kDTypes.end()) refuse_dtype(dlpack_name(dtype), argument);
  return known->dtype;
}

std::string dlpack_name(nb::dlpack::dtype dtype) {
  // `kNames` is indexed by DLPack's type code. The first `kFamilies` names are completed by the
  // number of bits, as in "int32".
  constexpr size_t kFamilies = 6;
  constexpr std::array kNames = {"int",
                                 "uint",
                                 "float",
                                 "void",
                                 "bfloat",
                                 "complex",
                                 "bool",
                                 "float8_e3m4",
                                 "float8_e4m3",
                                 "float8_e4m3b11fnuz",
                                 "float8_e4m3fn",
                                 "float8_e4m3fnuz",
                                 "float8_e5m2",
                                 "float8_e5m2fnuz",
                                 "float8_e8m0fnu",
                                 "float6_e2m3fn",
                                 "float6_e3m2fn",
                                 "float4_e2m1fn"};
  std::string name = dtype.code < kNames.size() ? kNames.at(dtype.code) : "an unknown type";
  if (dtype.code < kFamilies) name.append(std::to_string(dtype.bits));
  if (dtype.lanes != 1) name.append("_x").append(std::to_string(dtype.lanes));
  return name;
}

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  return std::ranges::find(kDTypes, dtype, &KnownDType::dtype)->dlpack;
}

Layout layout_named(nb::handle text) {
  return choose<Layout>(text, "layout", {"bhsd", "bshd", "thd"});
}

Format format_named(nb::handle text, std::string_view argument) {
  return choose<Format>(text, argument, {"int8", "int4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4"});
}

Compute compute_named(nb::handle text) {
  return choose<Compute>(text, "compute", {"exact", "int8"});
}

Per per_named(nb::handle text) {
  return choose<Per>(text, "per", {"tensor", "head", "channel", "token"});
}

BlockAxis block_axis_named(nb::handle text) {
  return choose<BlockAxis>(text, "block_axis", {"dim", "tokens"});
}

}  // namespace splitcore::binding
