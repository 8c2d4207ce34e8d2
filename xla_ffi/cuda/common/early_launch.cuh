// From Hopper on, a kernel can start while the last one still runs, and wait for it only once it
// needs its results. That hides most of its launch. A kernel that starts early must wait before it
// ends, so that whatever waits for it has also waited for all earlier kernels.
//
// A call's last kernel never lets the next one start; see Launcher::precedes_ours.
#pragma once

#include "core/portable.h"

namespace jax_sample::cuda {

JAX_SAMPLE_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

JAX_SAMPLE_INLINE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace jax_sample::cuda
