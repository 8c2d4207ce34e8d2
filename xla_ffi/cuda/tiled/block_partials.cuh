// The partial draws of a small batch: a block a tile, and every token hashed. With the whole chip
// at work, that takes less time than finding out which tokens could be left out.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/tiled/draw_params.cuh"
#include "cuda/tuning.h"

namespace jax_sample::cuda {

// Told how few tiles an SM gets, the compiler spends registers on running a thread's hashes side by
// side.
template <class Source, Task kTask>
__global__ void __launch_bounds__(kPartialThreads, tuning::kMostUnprunedTiles)
    block_partials(const TileGrid grid, const __grid_constant__ Problem problem) {
  __shared__ ReduceStorage storage;
  let_next_kernel_start();
  Block block(storage, kPartialThreads);
  const uint32_t number = blockIdx.y;
  const Settings settings = problem.settings_of</*kFlat=*/true>(number);
  const Source row = problem.logits_of<Source, /*kFlat=*/true>(number);
  BlockTile<Source, kPartialThreads> tile(row, tile_origin<kTask>(row) + blockIdx.x * kTileTokens);
  const DrawParams params(problem, number, settings);

  float maximum = -kInfinity;
#pragma unroll
  for (const float logit : tile.logits) maximum = max_or_nan(maximum, logit);
  DrawPartial partial = {};
  if (__builtin_expect(params.greedy, false)) {
    partial.maximum = block.max(maximum);
  } else {
    if (params.filtered) {
      const float least = params.least_kept(block.max(maximum));
#pragma unroll
      for (float& logit : tile.logits) logit = logit >= least ? logit : -kInfinity;
    }
    const Noise noise = params.noise();
    ApproxArgmax argmax(noise);
#pragma unroll
    for (int at = 0; at < tile.kTokens; ++at) {
      argmax.consider(tile.logits[at] * params.rate, tile.token(at), noise.bits(tile.token(at)));
    }
    const BestAndMax all = block.reduce_in_first_warp<Max>(BestAndMax::of(argmax.best(), maximum));
    if (threadIdx.x == 0) partial = params.partial(row, all.best, all.maximum());
  }
  if (threadIdx.x == 0) grid.row_of(grid.draws, number)[blockIdx.x] = partial;
  if (kTask == Task::kLogprobs && threadIdx.x / kWarp == 1) {
    const auto whole = WarpTile<Source>::by_index(row, blockIdx.x);
    write_softmax(grid, problem, number, blockIdx.x, whole, whole.maximum(), params);
  }
}

}  // namespace jax_sample::cuda
