// A row's settings, in the form that the draw within a tile uses.
#pragma once

#include "core/settings.h"
#include "cuda/tiled/partial.cuh"

namespace jax_sample::cuda {

// The size of a block that makes partial draws.
constexpr uint32_t kWarpsPerBlock = 4, kPartialThreads = kWarpsPerBlock * kWarp;

// A tile does not know its row's maximum. That would only shift all scores alike, so an estimate
// here is `logit * rate` plus the noise, both divided by log(2).
struct alignas(16) DrawParams {
  DrawParams() = default;
  JAX_SAMPLE_INLINE DrawParams(const Problem& p, uint32_t row, const Settings& s)
      : stream(p.noise_of</*kFlat=*/true>(row, s)),
        rate(kLog2E * reciprocal(draw_temperature(s))),
        logits_per_score(draw_temperature(s) * (1 / kLog2E)),
        min_p_temperature(filter_temperature(p, s)),
        least_z(min_p_least_z(s)),
        softmax_temperature(logprob_temperature(p, s)),
        // This route takes top-k and top-p only if all rows are greedy, so it need not read them.
        greedy(p.all_greedy || is_greedy({s.temperature})),
        filtered(!is_zero(s.min_p)) {}

  JAX_SAMPLE_INLINE Noise noise() const { return stream.as_low(); }

  // The least logit that min-p keeps if the row's maximum is this. A higher maximum only raises it.
  JAX_SAMPLE_INLINE float least_kept(float maximum) const {
    return fmaxf(logit_at_z(least_z, maximum, min_p_temperature), -FLT_MAX);
  }

  template <class Source>
  JAX_SAMPLE_INLINE DrawPartial partial(const Source& row, ApproxBest best, float maximum) const {
    if (!filtered) return {best, maximum, kInfinity};
    return {best, maximum, best.is_certain() ? row.load(row.data + best.token) : -kInfinity};
  }

  Noise stream;
  float rate, logits_per_score, min_p_temperature, least_z, softmax_temperature;
  uint32_t greedy, filtered;
};

// One warp leaves a tile's part of the log-probabilities beside that of the draw.
template <class Tile>
JAX_SAMPLE_INLINE void write_softmax(const TileGrid& grid, const Problem& problem, uint32_t row,
                                     uint32_t number, const Tile& tile, float maximum,
                                     const DrawParams& params) {
  const SoftmaxPartial partial =
      softmax_partial(tile, maximum, params.softmax_temperature, {false, bool(problem.num_kept)});
  if (warp_lane() == 0) grid.row_of(grid.softmaxes, row)[number] = partial;
}

}  // namespace jax_sample::cuda
