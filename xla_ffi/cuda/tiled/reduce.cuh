// The final: a block a row, which names the best heat's leader. Where estimates cannot tell, or
// min-p drops that leader, it draws again with exact scores among the tiles still in doubt.
#pragma once

#include "cuda/tiled/partial.cuh"

namespace jax_sample::cuda {

template <class Logit>
class RowReduction {
 public:
  JAX_SAMPLE_INLINE RowReduction(const TiledProblem& problem, uint32_t number,
                                 ReduceStorage& storage)
      : settings_(problem.settings_of(number)),
        params_(problem, settings_),
        row_(problem, number),
        partials_(partials_of(problem, number)),
        tiles_(problem.tiles),
        block_(storage) {}

  JAX_SAMPLE_INLINE int32_t winner() {
    wait_for_partials();
    float least = -FLT_MAX, maximum = -kInfinity;
    if (params_.filtered) {
      for_each_partial(
          [&](const TilePartial& partial, uint32_t) { maximum = fmaxf(maximum, partial.maximum); });
      least = params_.least_kept(block_max(block_, maximum));
    }
    ApproxBest best = {};
    for_each_partial([&](TilePartial partial, uint32_t) {
      maximum = max_or_nan(maximum, partial.maximum);
      if (partial.best_logit < least) partial.best.token |= ApproxBest::kAmbiguous;
      if (partial.maximum >= least) best = best.merge(partial.best);
    });
    merge_in_block(best, maximum, /*for_all=*/true);
    if (!is_valid(settings_, maximum)) return -1;
    if (params_.greedy) return first_at(maximum);

    const bool estimates_hold = is_moderate(settings_.temperature) &&
                                fabsf(maximum * params_.rate) < ApproxBest::kLargestEstimate;
    if (__builtin_expect(estimates_hold && best.is_certain(), true)) return best.token;
    uint32_t kept_level = 0;
    for_each_partial([&](const TilePartial& partial, uint32_t) {
      if (estimates_hold && partial.best_logit >= least) {
        kept_level = max(kept_level, partial.best.level);
      }
    });
    return draw_exactly(maximum, {block_.reduce<Max>(kept_level)});
  }

 private:
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_partial(Visit visit) const {
#pragma unroll 1
    for (uint32_t tile = threadIdx.x; tile < tiles_; tile += kTileThreads) {
      visit(TilePartial(partials_[tile]), tile);
    }
  }

  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_token(uint32_t number, Visit visit) const {
    const BlockTile<Logit> tile(row_, number);
#pragma unroll
    for (int at = 0; at < tile.kTokens; ++at) visit(tile.logits[at], tile.token(at));
  }

  JAX_SAMPLE_INLINE int32_t first_at(float maximum) {
    uint32_t first_tile = ~0u, first = kLastIndex;
    for_each_partial([&](const TilePartial& partial, uint32_t tile) {
      if (partial.maximum == maximum) first_tile = min(first_tile, tile);
    });
    for_each_token(block_.reduce<Min>(first_tile), [&](float logit, uint32_t token) {
      if (logit == maximum) first = min(first, token);
    });
    return block_.reduce<Min>(first);
  }

  // Only tiles whose leader is not clearly behind `kept`, a kept token's lead, can hold the winner.
  JAX_SAMPLE_INLINE int32_t draw_exactly(float maximum, ApproxBest kept) {
    const Scale<float> filter(maximum, params_.filter_temperature, row_.size);
    const Draw draw = {{maximum, settings_.temperature, row_.size}, params_.noise()};
    Candidate best = Draw::opening();
    const float least =
        Order<float>::value(max(min_p_cut(settings_, filter), draw.reach(Draw::score(best))));
    for (uint32_t first = 0; first < tiles_; first += kWarp) {
      const uint32_t tile = first + warp_lane();
      const TilePartial partial = tile < tiles_ ? partials_[tile] : TilePartial{{}, -kInfinity};
      const bool in_doubt = partial.maximum >= least &&
                            (partial.best.level >= kept.level || kept.is_close(partial.best.level));
      for (uint32_t left = __ballot_sync(kAllLanes, in_doubt); left; left &= left - 1) {
        for_each_token(first + __ffs(left) - 1, [&](float logit, uint32_t token) {
          if (logit >= least) best = draw.consider(best, logit, token);
        });
      }
    }
    return Order<float>::index(block_.reduce<Max>(best));
  }

  const Settings settings_;
  const DrawParams params_;
  const TiledRow<Logit> row_;
  const TilePartial* const partials_;
  const uint32_t tiles_;
  Block block_;
};

template <class Logit>
__global__ void __launch_bounds__(kTileThreads)
    reduce_partials(const __grid_constant__ TiledProblem problem) {
  __shared__ ReduceStorage storage;
  const int32_t winner = RowReduction<Logit>(problem, blockIdx.x, storage).winner();
  if (threadIdx.x == 0) problem.token[blockIdx.x] = winner;
}

}  // namespace jax_sample::cuda
