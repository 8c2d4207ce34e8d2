// What Python needs to know about the handlers while it lowers a call. None of it needs a GPU.
#pragma once

#include <nanobind/nanobind.h>

namespace jax_sample {

// Defines `buffers`, `workspaces` and `sort_workspace_size`.
void define_descriptions(nanobind::module_& module);

}  // namespace jax_sample
