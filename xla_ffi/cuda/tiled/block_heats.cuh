// The heats of a small batch: a block a tile, and every token hashed. With the whole chip at work,
// that takes less time than finding out which tokens could be left out.
#pragma once

#include "cuda/tiled/heat.cuh"

namespace jax_sample::cuda {

template <class Logit>
__global__ void __launch_bounds__(kTileThreads)
    block_heats(const __grid_constant__ TiledProblem problem) {
  __shared__ Mailbox mailbox;
  let_final_start();
  const uint32_t number = blockIdx.y;
  const Settings settings = problem.settings_of(number);
  const TiledRow<Logit> row(problem, number);
  BlockTile<Logit> tile(row, blockIdx.x);
  const Terms terms(problem, settings);

  float max = -kInfinity;
#pragma unroll
  for (const float logit : tile.logits) max = max_or_nan(max, logit);
  Lead lead = {};
  if (!terms.greedy) {
    if (terms.filtered) {
      Block block(mailbox);
      const float least = terms.least_kept(block_max(block, max));
#pragma unroll
      for (float& logit : tile.logits) logit = logit >= least ? logit : -kInfinity;
    }
    const Noise noise = terms.noise();
    Contestant contestant(noise);
#pragma unroll
    for (int at = 0; at < tile.kTokens; ++at) {
      contestant.enter(tile.logits[at] * terms.rate, tile.token(at), noise.bits(tile.token(at)));
    }
    lead = contestant.lead();
  }
  merge_in_block(lead, max, /*for_all=*/false);
  if (threadIdx.x == 0) heats_of(problem, number)[blockIdx.x] = terms.heat(row, lead, max);
}

}  // namespace jax_sample::cuda
