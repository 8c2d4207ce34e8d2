// The kernels of the short route.
#pragma once

#include "core/rule.h"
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

// A call that is_plain_score has no cut and no token for the Rule to find, and so little work for
// each token that the Rule's questions would take half of its time. This kernel goes straight to
// the few results that such a call can have, and gives them the bits that ResultWriter does.
static __global__ void __launch_bounds__(ShortLayout::kMostBlockThreads, 10)
    score_short_rows(const ShortLayout layout, const __grid_constant__ Problem p) {
  const uint32_t number = short_row_number(layout);
  if (number >= p.batch.rows) return;
  Settings settings;
  if (p.temperature) settings.temperature = *p.row_of</*kFlat=*/true>(p.temperature, number, 1);
  const int32_t width = max(p.scored_tokens.width, 0);
  const int32_t* const tokens = p.row_of</*kFlat=*/true>(p.scored_tokens, number, width);
  ShortRow row(p, number, layout, short_logits);
  if (row.lane() == 0) p.token.set(number, -1);
  if (!is_valid(settings, row.maximum())) {
    return ResultWriter<Task::kCdfOrScore, ShortRow>(p, number, row).write_invalid();
  }

  const Scale<float> scale(row.maximum(), logprob_temperature(p, settings), p.vocab.weight_unit);
  const SoftmaxSums sums = row.softmax_sums(scale, {bool(p.entropy), false});
  const float log_total = scale.log_of(sums.total);
  if (row.lane() == 0) {
    p.row_max.set(number, row.maximum() + 0.0f);  // The sum turns -0 into 0.
    p.log_total.set(number, log_total);
    if (p.entropy) p.entropy.set(number, sums.entropy(log_total));
  }
  const auto exists = [&](uint32_t token) { return token < uint32_t(p.vocab.size); };
#pragma unroll 1
  for (uint32_t at = row.lane(); at < width; at += row.lanes()) {
    const int32_t token = tokens[at];
    p.scored_logprobs.set(number, at, exists(token) ? scale.z(row.at(token)) - log_total : kNaN);
  }
#pragma unroll 1
  for (int32_t at = 0; at < p.scored_ranks.width; ++at) {
    const int32_t token = tokens[at];
    const int32_t rank =
        exists(token) ? row.count_kept(Order<float>::sort_key(row.at(token), token)) : 0;
    if (row.lane() == 0) p.scored_ranks.set(number, at, rank);
  }
}

}  // namespace jax_sample::cuda
