// The sort-free sampler, which is the implementation "fused" on a GPU.
#pragma once

#include "cuda/dispatch.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// Enqueues the work on the current device, and returns. Any call can run with no workspace.
Status run_fused(const Problem& problem, const Workspaces& workspaces, LaunchOverrides overrides,
                 const Launcher& launcher);

}  // namespace jax_sample::cuda
