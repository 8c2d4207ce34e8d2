// From Hopper on, the reduction starts while the partials are still being made, and waits only once
// it needs them. That hides most of its launch.
#pragma once

#include "core/portable.h"

namespace jax_sample::cuda {

JAX_SAMPLE_INLINE void let_reduction_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

JAX_SAMPLE_INLINE void wait_for_partials() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace jax_sample::cuda
