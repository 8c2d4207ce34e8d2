// The kernels of the short route.
#pragma once

#include "core/rule.h"
#include "cuda/common/plain_score.cuh"
#include "cuda/short/row.cuh"

namespace jax_sample::cuda {

extern __shared__ float4 short_logits[];

JAX_SAMPLE_INLINE uint32_t short_row_number(ShortLayout layout) {
  return blockIdx.x * (blockDim.x >> layout.log2_lanes) + (threadIdx.x >> layout.log2_lanes);
}

template <Task kTask>
__global__ void __launch_bounds__(ShortLayout::kMostBlockThreads, 8)
    sample_short_rows(const ShortLayout layout, const __grid_constant__ Problem problem) {
  const uint32_t number = short_row_number(layout);
  if (number >= problem.batch.rows) return;
  const Settings settings = problem.settings_of(number);
  ShortRow row(problem, number, layout, short_logits);
  Rule<kTask, ShortRow>::apply(problem, number, row, settings);
}

static __global__ void __launch_bounds__(ShortLayout::kMostBlockThreads, 10)
    score_short_rows(const ShortLayout layout, const __grid_constant__ Problem problem) {
  const uint32_t number = short_row_number(layout);
  if (number >= problem.batch.rows) return;
  const Settings settings = plain_score_settings(problem, number);
  ShortRow row(problem, number, layout, short_logits);
  write_plain_score(problem, number, row, settings);
}

}  // namespace jax_sample::cuda
