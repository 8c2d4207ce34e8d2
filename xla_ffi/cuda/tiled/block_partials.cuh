// The heats of a small batch: a block a tile, and every token hashed. With the whole chip at work,
// that takes less time than finding out which tokens could be left out.
#pragma once

#include "cuda/tiled/partial.cuh"

namespace jax_sample::cuda {

template <class Logit>
__global__ void __launch_bounds__(kTileThreads)
    block_partials(const __grid_constant__ TiledProblem problem) {
  __shared__ ReduceStorage storage;
  let_reduction_start();
  const uint32_t number = blockIdx.y;
  const Settings settings = problem.settings_of(number);
  const TiledRow<Logit> row(problem, number);
  BlockTile<Logit> tile(row, blockIdx.x);
  const DrawParams params(problem, settings);

  float maximum = -kInfinity;
#pragma unroll
  for (const float logit : tile.logits) maximum = max_or_nan(maximum, logit);
  ApproxBest best = {};
  if (!params.greedy) {
    if (params.filtered) {
      Block block(storage);
      const float least = params.least_kept(block_max(block, maximum));
#pragma unroll
      for (float& logit : tile.logits) logit = logit >= least ? logit : -kInfinity;
    }
    const Noise noise = params.noise();
    ApproxArgmax argmax(noise);
#pragma unroll
    for (int at = 0; at < tile.kTokens; ++at) {
      argmax.consider(tile.logits[at] * params.rate, tile.token(at), noise.bits(tile.token(at)));
    }
    best = argmax.best();
  }
  merge_in_block(best, maximum, /*for_all=*/false);
  if (threadIdx.x == 0)
    partials_of(problem, number)[blockIdx.x] = params.partial(row, best, maximum);
}

}  // namespace jax_sample::cuda
