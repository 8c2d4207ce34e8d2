#pragma once

#include "core/problem.h"

namespace jax_sample::cuda {

struct FusedKernel {
  const void* function;  // takes a Problem
  uint32_t shared_bytes_per_thread;
};

template <class Logit>
FusedKernel fused_kernel(Task task);

}  // namespace jax_sample::cuda
