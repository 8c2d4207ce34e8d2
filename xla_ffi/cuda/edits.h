// The kernel that lists each row's edits, before a route runs.
#pragma once

#include "core/problem.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// The problem must have a row, and its workspace of edits.
Status launch_make_edits(const Problem& problem, const Launcher& launcher);

}  // namespace jax_sample::cuda
