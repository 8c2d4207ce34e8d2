// The tiled route's second kernel: a block a row, which runs the rule on the row's partials.
#pragma once

#include "core/rule.h"
#include "cuda/common/tile.cuh"
#include "cuda/tiled/draw_params.cuh"
#include "cuda/tiled/early_launch.cuh"

namespace jax_sample::cuda {

// The rule's view of a row whose tiles have each made a partial draw.
template <class Source>
class TiledRow {
 public:
  using Value = float;
  using SortKey = SortKeyOf<float>;
  static constexpr bool kSelects = false;

  // Merges the partials, which nearly always decides the draw.
  JAX_SAMPLE_INLINE TiledRow(const TileGrid& grid, const Problem& problem, uint32_t number,
                             const Settings& settings, ReduceStorage& storage)
      : row_(problem.logits_of<Source, /*kFlat=*/true>(number)),
        partials_(grid.draws_of(number)),
        tiles_(grid.tiles),
        block_(storage) {
    const DrawParams params(problem, number, settings);
    wait_for_partials();
    float least = -FLT_MAX, maximum = -kInfinity;
    if (params.filtered) {
      for_each_partial(
          [&](const DrawPartial& partial, uint32_t) { maximum = fmaxf(maximum, partial.maximum); });
      least = params.least_kept(block_.max(maximum));
    }
    ApproxBest best = {};
    for_each_partial([&](DrawPartial partial, uint32_t) {
      maximum = max_or_nan(maximum, partial.maximum);
      // The tile applied min-p with too low a maximum, and its best token is dropped after all.
      if (partial.best_logit < least) partial.best.token |= ApproxBest::kAmbiguous;
      if (partial.maximum >= least) best = best.merge(partial.best);
    });
    const BestAndMax all = block_.reduce<Max>(BestAndMax::of(best, maximum));
    maximum_ = all.maximum();
    estimates_hold_ = is_moderate(settings.temperature) &&
                      fabsf(maximum_ * params.rate) < ApproxBest::kLargestEstimate;
    winner_ =
        !params.greedy && estimates_hold_ && all.best.is_certain() ? int32_t(all.best.token) : -1;
  }

  // The token drawn, or -1 if the partials leave that open.
  JAX_SAMPLE_INLINE int32_t winner() const { return winner_; }

  JAX_SAMPLE_INLINE uint32_t lane() const { return threadIdx.x; }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return kTileThreads; }
  JAX_SAMPLE_INLINE float at(int32_t token) const { return row_.at(token); }
  JAX_SAMPLE_INLINE PlainRowState<float>& state() { return state_; }
  JAX_SAMPLE_INLINE float maximum() const { return maximum_; }

  JAX_SAMPLE_INLINE SortKey first() {
    uint32_t first_tile = ~0u, first = kLastIndex;
    for_each_partial([&](const DrawPartial& partial, uint32_t tile) {
      if (partial.maximum == maximum_) first_tile = min(first_tile, tile);
    });
    for_each_token(block_.reduce<Min>(first_tile), [&](float logit, uint32_t token) {
      if (logit == maximum_) first = min(first, token);
    });
    return Order<float>::sort_key(maximum_, block_.reduce<Min>(first));
  }

  // Where the estimates could not tell, this draws again with exact scores. It reads only the tiles
  // whose best token is not clearly behind one that is kept.
  JAX_SAMPLE_INLINE int32_t draw(SortKey cut, const Draw& draw) {
    if (winner_ >= 0) return winner_;
    uint32_t kept_level = 0;
    for_each_partial([&](const DrawPartial& partial, uint32_t) {
      if (estimates_hold_ && partial.best_logit >= Order<float>::value(cut)) {
        kept_level = max(kept_level, partial.best.level);
      }
    });
    const ApproxBest kept = {block_.reduce<Max>(kept_level)};

    Candidate best = Draw::worst();
    const float least = Order<float>::value(max(cut, draw.reach(Draw::score(best))));
    for (uint32_t first = 0; first < tiles_; first += kWarp) {
      const uint32_t tile = first + warp_lane();
      const DrawPartial partial = tile < tiles_ ? partials_[tile] : DrawPartial{{}, -kInfinity};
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

 private:
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_partial(Visit visit) const {
#pragma unroll 1
    for (uint32_t tile = threadIdx.x; tile < tiles_; tile += kTileThreads) {
      visit(DrawPartial(partials_[tile]), tile);
    }
  }

  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_token(uint32_t number, Visit visit) const {
    const BlockTile<Source> tile(row_, aligned_tile_start(row_, number));
#pragma unroll
    for (int at = 0; at < tile.kTokens; ++at) visit(tile.logits[at], tile.token(at));
  }

  const Source row_;
  const DrawPartial* const partials_;
  const uint32_t tiles_;
  Block block_;
  PlainRowState<float> state_;
  float maximum_;
  bool estimates_hold_;
  int32_t winner_;
};

// With SMs full of blocks, a thousand rows take one wave. Only the rare exact draw spills for that.
template <class Source>
__global__ void __launch_bounds__(kTileThreads, kSmThreads / kTileThreads)
    reduce_partials(const TileGrid grid, const __grid_constant__ Problem problem) {
  __shared__ ReduceStorage storage;
  const uint32_t number = blockIdx.x;
  const Settings settings = problem.settings_of</*kFlat=*/true>(number);
  TiledRow<Source> row(grid, problem, number, settings, storage);
  if (__builtin_expect(row.winner() >= 0 && is_valid(settings, row.maximum()), true)) {
    if (threadIdx.x == 0) problem.token.set(number, row.winner());
    return;
  }
  Rule<Task::kSample, TiledRow<Source>>::apply(problem, number, row, settings);
}

}  // namespace jax_sample::cuda
