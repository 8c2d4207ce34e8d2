// The second kernel of the tiled draw: a block a row, which runs the Rule on the row's partials.
#pragma once

#include "core/rule.h"
#include "cuda/common/early_launch.cuh"
#include "cuda/tiled/draw_params.cuh"
#include "cuda/tiled/tiled_row.cuh"

namespace jax_sample::cuda {

constexpr uint32_t kReductionThreads = 256;

template <class Source, Task kTask>
class GumbelRow : public TiledRow<Source, kReductionThreads> {
  using Base = TiledRow<Source, kReductionThreads>;
  using Base::block_, Base::maximum_, Base::row_, Base::tiles_;

 public:
  // Merges the partials, which nearly always decides the draw.
  JAX_SAMPLE_INLINE GumbelRow(const TileGrid& grid, const Problem& problem, uint32_t number,
                              const Settings& settings, ReduceStorage& storage)
      : Base(problem.logits_of<Source, /*kFlat=*/true>(number), grid, number, storage),
        partials_(grid.row_of(grid.draws, number)) {
    const DrawParams params(problem, number, settings);
    noise_ = params.noise();
    wait_for_last_kernel();
    float least = -FLT_MAX, maximum = -kInfinity;
    if (params.filtered || params.greedy) {
      Base::for_each(partials_, [&](const DrawPartial& partial, uint32_t) {
        maximum = max_or_nan(maximum, partial.maximum);
      });
      maximum_ = block_.max(maximum);
      if (params.greedy) {
        winner_ = kTask == Task::kSample ? Order<float>::index(first()) : -1;
        return;
      }
      least = params.least_kept(maximum_);
    }
    ApproxBest best = {};
    Base::for_each(partials_, [&](DrawPartial partial, uint32_t) {
      maximum = max_or_nan(maximum, partial.maximum);
      // The tile applied min-p with too low a maximum, and its best token is dropped after all.
      if (partial.best_logit < least) partial.best.token |= ApproxBest::kAmbiguous;
      if (partial.maximum >= least) best = best.merge(partial.best);
    });
    const BestAndMax all = block_.template reduce<Max>(BestAndMax::of(best, maximum));
    maximum_ = all.maximum();
    estimates_hold_ = is_moderate(settings.temperature) &&
                      fabsf(maximum_ * params.rate) < ApproxBest::kLargestEstimate;
    winner_ = estimates_hold_ && all.best.is_certain() ? int32_t(all.best.token) : -1;
  }

  // The token drawn, or -1 if the partials leave that open.
  JAX_SAMPLE_INLINE int32_t winner() const { return winner_; }

  JAX_SAMPLE_INLINE SortKeyOf<float> first() {
    return Base::first_in(partials_, tile_origin<kTask>(row_));
  }

  // Where the estimates could not tell, this draws again with exact scores. It reads only the tiles
  // whose best token is not clearly behind one that is kept. Under min-p some row of a large batch
  // nearly always comes here, and the whole call waits for it.
  JAX_SAMPLE_INLINE int32_t draw(SortKeyOf<float> cut, const Draw& general) {
    if (winner_ >= 0) return winner_;
    // Ours is the same noise, but the compiler knows it to be "low" and leaves out half the code.
    const Draw draw = {general.scale, noise_};
    const auto best_is_kept = [&](const DrawPartial& partial) {
      return estimates_hold_ && partial.best_logit >= Order<float>::value(cut);
    };
    uint32_t kept_level = 0;
    Base::for_each(partials_, [&](const DrawPartial& partial, uint32_t) {
      if (best_is_kept(partial)) kept_level = max(kept_level, partial.best.level);
    });
    const ApproxBest kept = {block_.template reduce<Max>(kept_level)};

    Candidate best = Draw::worst();
    const float least = Order<float>::value(max(cut, draw.reach(Draw::score(best))));
    for (uint32_t first = 0; first < tiles_; first += kWarp) {
      const uint32_t tile = first + warp_lane();
      const DrawPartial partial = tile < tiles_ ? partials_[tile] : DrawPartial{{}, -kInfinity};
      const bool in_doubt = partial.maximum >= least &&
                            (partial.best.level >= kept.level || kept.is_close(partial.best.level));
      for (uint32_t left = __ballot_sync(kAllLanes, in_doubt); left; left &= left - 1) {
        const uint32_t number = first + __ffs(left) - 1;
        const DrawPartial own = partials_[number];
        // A best token that is certain and kept beats the rest of its tile, which is then not read.
        Tokens tokens = best_is_kept(own) && own.best.is_certain()
                            ? Tokens{own.best.token, threadIdx.x == kReductionThreads - 1}
                            : tokens_reaching(least, number);
        // Few blocks run this code, so it is seldom in the instruction cache. One copy of it is
        // fetched sooner than one for each of a thread's tokens.
#pragma unroll 1
        for (; tokens.marks; tokens.marks &= tokens.marks - 1) {
          const uint32_t token = tokens.first + (__ffs(tokens.marks) - 1) * kReductionThreads;
          const float logit = row_.at(token);
          if (logit >= least) best = draw.consider(best, logit, token);
        }
      }
    }
    return Order<float>::index(block_.template reduce<Max>(best));
  }

 private:
  // Some of a thread's tokens. Bit i of `marks` stands for token first + i * kReductionThreads.
  struct Tokens {
    uint32_t first, marks;
  };

  JAX_SAMPLE_INLINE Tokens tokens_reaching(float least, uint32_t tile_number) const {
    const BlockTile<Source, kReductionThreads> tile(
        row_, tile_origin<kTask>(row_) + tile_number * kTileTokens);
    uint32_t marks = 0;
#pragma unroll
    for (int at = 0; at < tile.kTokens; ++at) marks |= (tile.logits[at] >= least) << at;
    return {tile.token(0), marks};
  }

  const DrawPartial* const partials_;
  Noise noise_;
  bool estimates_hold_ = false;
  int32_t winner_;
};

// With as many blocks as an SM can hold, a thousand rows take one wave. Only the data-centre
// cards hold eight.
template <Task kTask>
constexpr int kReductionsPerSm =
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
    kTask == Task::kSample ? 8 : 5;
#else
    4;
#endif

template <class Source, Task kTask>
__global__ void __launch_bounds__(kReductionThreads, kReductionsPerSm<kTask>)
    reduce_draws(const TileGrid grid, const __grid_constant__ Problem problem) {
  __shared__ ReduceStorage storage;
  const uint32_t number = blockIdx.x;
  Settings settings = problem.settings_of</*kFlat=*/true>(number);
  settings.random_val = Settings{}.random_val;  // This route has none, so it need not look.
  // Few rows need the Rule for a token alone, so their settings wait here and not in registers. The
  // row's constructor has a barrier, after which all threads can read them.
  __shared__ Settings saved_settings;
  if (kTask == Task::kSample && threadIdx.x == 0) saved_settings = settings;
  GumbelRow<Source, kTask> row(grid, problem, number, settings, storage);
  if (__builtin_expect(
          kTask == Task::kSample && row.winner() >= 0 && is_valid(settings, row.maximum()), true)) {
    if (threadIdx.x == 0) problem.token.set(number, row.winner());
    return;
  }
  if (kTask == Task::kSample) settings = saved_settings;
  Rule<kTask, decltype(row)>::apply(problem, number, row, settings);
}

}  // namespace jax_sample::cuda
