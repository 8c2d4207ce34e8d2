// Which cards and drivers this build of the kernels can run on.
#pragma once

#include <string>

namespace jax_sample::cuda {

// The oldest architecture that was compiled for, such as 75. This needs no driver.
int least_compute_capability();

// CUDA's reason why the kernels do not load on this device, or an empty string if they do.
std::string why_unusable(int device);

}  // namespace jax_sample::cuda
