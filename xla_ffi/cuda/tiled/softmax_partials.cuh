// The first kernel of the tiled softmax: a warp reads one tile, and leaves all that a cdf draw and
// a score need of it.
#pragma once

#include "core/settings.h"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/tiled/partial.cuh"

namespace jax_sample::cuda {

constexpr uint32_t kSoftmaxWarps = 4;

// How many of this lane's tokens are `token` itself or rank before it.
template <class Source>
JAX_SAMPLE_INLINE uint32_t count_through(const WarpTile<Source>& tile, bool is_uncapped,
                                         int32_t start, float logit, int32_t token) {
  // Ties count in a tile that lies before the token, and do not in one that lies after it.
  const SortKeyOf<float> key = Order<float>::sort_key(logit, token);
  if (is_uncapped && uint32_t(token - start) >= kTileTokens) {
    return __popc(tile.marks(start < token ? logit : Order<float>::value_above(key)));
  }
  uint32_t count = 0;
#pragma unroll
  for (int at = 0; at < 32; ++at) {
    const int32_t other = start + tile.lane_offset() + tile.mark_offset(at);
    count += tile.value(at) > logit || (tile.value(at) == logit && other <= token);
  }
  return count;
}

// Adds this tile's part to each scored token's rank. Integer sums are the same in any order.
template <class Source>
JAX_SAMPLE_INLINE void add_ranks(const Problem& problem, uint32_t number, const Source& row,
                                 const WarpTile<Source>& tile, int32_t start, float maximum) {
  const int32_t width = problem.scored_ranks.width;
  const int32_t* tokens = problem.row_of(problem.scored_tokens, number, width);
  int32_t* ranks = problem.scored_ranks.data + uint64_t(number) * width;
#pragma unroll 1
  for (int32_t first = 0; first < width; first += kWarp) {
    // Each lane fetches one token. Most tiles have nothing as high as a likely token.
    const int32_t own_token = first + warp_lane() < width ? tokens[first + warp_lane()] : -1;
    const float own_logit = row.has(own_token) ? row.at(own_token) : kNaN;
#pragma unroll 1
    for (uint32_t left = __ballot_sync(kAllLanes, own_logit <= maximum); left; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const uint32_t count = warp_reduce<Sum>(count_through(
          tile, row.transform.is_uncapped(), start, __shfl_sync(kAllLanes, own_logit, lane),
          __shfl_sync(kAllLanes, own_token, lane)));
      if (warp_lane() == 0) atomicAdd(ranks + first + lane, count);
    }
  }
}

template <class Source>
__global__ void __launch_bounds__(kSoftmaxWarps* kWarp, 8)
    softmax_partials(const TileGrid grid, const __grid_constant__ Problem problem) {
  let_next_kernel_start();
  // The shuffle tells the compiler that all lanes agree.
  const uint32_t at = blockIdx.x * kSoftmaxWarps + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const uint32_t logit_row = at / grid.tiles, tile_number = at % grid.tiles;
  if (logit_row >= grid.rows) return;
  uint32_t number;
  Source row;
  Settings settings;
  grid.with_layout([&](auto flat) {
    number = flat.value ? logit_row : problem.batch.first_row_at(logit_row, problem.logits.axes);
    row = problem.logits_of<Source, flat.value>(number);
    if (problem.temperature)
      settings.temperature = *problem.row_of<flat.value>(problem.temperature, number, 1);
  });
  const auto tile = WarpTile<Source>::by_index(row, tile_number);
  const float maximum = tile.maximum();

  // The draw and the log-probabilities usually have the same temperature, and then share one sum.
  const float for_draw = draw_temperature(settings);
  const float for_results = grid.softmaxes ? logprob_temperature(problem, settings) : for_draw;
  const SoftmaxExtras extras = {bool(problem.entropy), bool(problem.num_kept)};
  SoftmaxPartial partial = softmax_partial(tile, maximum, for_results, extras);
  if (grid.softmaxes && warp_lane() == 0) grid.softmaxes[at] = partial;
  if (problem.key) {
    if (for_draw != for_results) partial = softmax_partial(tile, maximum, for_draw, {});
    if (warp_lane() == 0) grid.cdfs[at] = partial;
  }
  if (problem.scored_ranks)
    add_ranks(problem, number, row, tile, tile_number * kTileTokens, maximum);
  if (at == 0) wait_for_last_kernel();
}

}  // namespace jax_sample::cuda
