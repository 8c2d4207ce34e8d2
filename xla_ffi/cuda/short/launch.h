// The short route, in which 1 to 32 lanes share a row. docs/fused-kernel.md is the guide to it.
#pragma once

#include "cuda/dispatch.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// Enqueues one kernel. The route must accept the problem, which must have a row.
Status launch_short_rows(const Problem& problem, LaunchOverrides overrides,
                         const Launcher& launcher);

}  // namespace jax_sample::cuda
