// Runs the GPU's soft cap on every float32.
#pragma once

#include <cuda_runtime_api.h>

namespace jax_sample::test {

struct SoftCapFaults {
  unsigned decreases = 0;  // logits that are capped to less than the one below them
  unsigned pruned = 0;     // logits that are below the threshold for their own capped value
  float worst_ulps = 0;    // the largest error, in units in the last place
};

cudaError_t check_soft_cap(float cap, SoftCapFaults& faults);

}  // namespace jax_sample::test
