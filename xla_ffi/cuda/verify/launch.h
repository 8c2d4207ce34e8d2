// verify_draft on a GPU.
#pragma once

#include "core/verification.h"
#include "cuda/dispatch.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// Enqueues the work on the current device, and returns. The overrides are for the rows' statistics.
Status run_verification(Verification verification, const VerificationWorkspaces& workspaces,
                        LaunchOverrides overrides, const Launcher& launcher);

}  // namespace jax_sample::cuda
