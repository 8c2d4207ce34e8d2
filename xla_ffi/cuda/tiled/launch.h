// The tiled route, for calls with no cut to select. docs/fused-kernel.md is the guide to it.
#pragma once

#include "cuda/dispatch.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// Enqueues the partial draws and their reduction. The route must accept the problem, which must
// have a row. An override of one tile a block gives each tile a whole block.
Status launch_tiled_draw(const Problem& problem, const Workspaces& workspaces,
                         LaunchOverrides overrides, const Launcher& launcher);

}  // namespace jax_sample::cuda
