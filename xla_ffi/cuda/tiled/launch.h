// The tiled routes, for calls with no cut to select. docs/fused-kernel.md is the guide to them.
//
// Each enqueues a kernel that makes partials and one that reduces them. The route must accept the
// problem, which must have a row, and the workspaces must be as the route wants them.
#pragma once

#include "cuda/dispatch.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// An override of one tile a block gives each tile a whole block.
Status launch_tiled_draw(const Problem& problem, const Workspaces& workspaces,
                         LaunchOverrides overrides, const Launcher& launcher);

// Only the first of the tiled softmax's kernels, for a caller that reduces the partials itself.
Status launch_softmax_partials(const Problem& problem, const Workspaces& workspaces,
                               LaunchOverrides overrides, const Launcher& launcher);

Status launch_tiled_softmax(const Problem& problem, const Workspaces& workspaces,
                            LaunchOverrides overrides, const Launcher& launcher);

}  // namespace jax_sample::cuda
