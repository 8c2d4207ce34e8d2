// The cluster route: one launch, with a cluster of blocks for each row.
#pragma once

#include "cuda/dispatch.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// The problem must have a row.
Status launch_clusters(const Problem& problem, LaunchOverrides overrides, const Launcher& launcher);

}  // namespace jax_sample::cuda
