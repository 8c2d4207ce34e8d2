// verify_draft on a CPU.
#pragma once

#include "core/verification.h"
#include "cpu/sampler.h"

namespace jax_sample::cpu {

// The verification must have its workspaces. This returns as `solve` does.
void verify(const Verification& verification, const Loops& loops, const ThreadPool& pool);

}  // namespace jax_sample::cpu
