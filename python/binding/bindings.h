// Each function here adds one source file's bindings to the module. python/splitcore/_native.pyi
// gives their Python types, and a test compares that file with the module.
#pragma once

#include <nanobind/nanobind.h>

namespace splitcore::binding {

void bind_arrays(nanobind::module_& module);
void bind_ascend(nanobind::module_& module);
void bind_attention(nanobind::module_& module);
void bind_attention_options(nanobind::module_& module);
void bind_bands(nanobind::module_& module);
void bind_caches(nanobind::module_& module);
void bind_gradients(nanobind::module_& module);
void bind_inspect(nanobind::module_& module);
void bind_sdpa(nanobind::module_& module);
void bind_select_blocks(nanobind::module_& module);
void bind_split(nanobind::module_& module);
void bind_torch_tensors(nanobind::module_& module);
void bind_transformers(nanobind::module_& module);

}  // namespace splitcore::binding
