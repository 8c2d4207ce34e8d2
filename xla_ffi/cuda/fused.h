// The sort-free sampler, which is the implementation "fused" on a GPU.
#pragma once

#include "cuda/dispatch.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// Enqueues the work on the current device, and returns. Only edits must have their workspace.
Status run_fused(Problem problem, const Workspaces& workspaces, LaunchOverrides overrides,
                 const Launcher& launcher);

}  // namespace jax_sample::cuda
