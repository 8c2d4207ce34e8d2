// A heat is the draw within one tile of a row. This is what the heats and the final agree on.
#pragma once

#include "core/rule.h"
#include "cuda/common/approx_argmax.cuh"
#include "cuda/tiled/tile.cuh"

namespace jax_sample::cuda {

struct alignas(kBytesPerTile) TilePartial {
  ApproxBest best;   // no token of the tile that can win the row is clearly better
  float maximum;     // NaN if any logit is
  float best_logit;  // for min-p to judge: +inf if there is none, and -inf if there is doubt
};

JAX_SAMPLE_INLINE TilePartial* partials_of(const TiledProblem& problem, uint32_t row) {
  return problem.partials + uint64_t(row) * problem.tiles;
}

// A row's settings, as its heats use them. A score is `logit * rate` plus noise, in powers of two.
struct alignas(16) DrawParams {
  DrawParams() = default;
  JAX_SAMPLE_INLINE DrawParams(const TiledProblem& p, const Settings& s)
      : key{s.key[0], s.key[1]},
        first_counter(uint64_t(s.noise_place[0]) * uint32_t(p.vocab)),
        rate(kLog2E * reciprocal(s.temperature)),
        logits_per_score(s.temperature * (1 / kLog2E)),
        filter_temperature(p.temperature_last ? 1 : s.temperature),
        least_z(is_zero(s.min_p) ? -kInfinity : accurate_log(s.min_p)),
        greedy(p.all_greedy || is_zero(s.temperature)),
        filtered(!is_zero(s.min_p)) {}

  JAX_SAMPLE_INLINE Noise noise() const { return {key[0], key[1], first_counter, 0, false}; }

  // Min-p's cut if the row's maximum is `max`. A higher maximum only raises it.
  JAX_SAMPLE_INLINE float least_kept(float maximum) const {
    return fmaxf(fma_rounded_up(filter_temperature, least_z, maximum), -FLT_MAX);
  }

  template <class Logit>
  JAX_SAMPLE_INLINE TilePartial partial(const TiledRow<Logit>& row, ApproxBest best,
                                        float maximum) const {
    if (!filtered) return {best, maximum, kInfinity};
    return {best, maximum, best.is_certain() ? widen(row.data[best.token]) : -kInfinity};
  }

  uint32_t key[2];
  uint64_t first_counter;
  float rate, logits_per_score, filter_temperature, least_z;
  uint32_t greedy, filtered;
};

// Orders as the value does, with max_or_nan's NaN on top. Unlike Order's key it keeps -0 apart,
// which makes it cheaper. It is its own inverse.
JAX_SAMPLE_INLINE int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

JAX_SAMPLE_INLINE float warp_max(float value) {
  return __int_as_float(ordered(__reduce_max_sync(kAllLanes, ordered(__float_as_int(value)))));
}

// Turns each thread's lead and maximum into its block's, in all warps or only in the first.
JAX_SAMPLE_INLINE void merge_in_block(ApproxBest& best, float& maximum, bool for_all) {
  constexpr uint32_t kWarps = kTileThreads / kWarp;
  __shared__ TilePartial parts[kWarps];
  const TilePartial own = {warp_reduce<Max>(best), warp_max(maximum)};
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (!for_all && threadIdx.x >= kWarp) return;
  const TilePartial part =
      threadIdx.x % kWarp < kWarps ? parts[threadIdx.x % kWarp] : TilePartial{{}, -kInfinity};
  best = warp_reduce<Max>(part.best), maximum = warp_max(part.maximum);
}

// A NaN may go unnoticed here.
JAX_SAMPLE_INLINE float block_max(Block& block, float value) {
  return Order<float>::value_of_bits(block.reduce<Max>(Order<float>::bits(value)));
}

// From Hopper on, the final starts while the heats run, and waits only once it needs their results.
JAX_SAMPLE_INLINE void let_reduction_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

JAX_SAMPLE_INLINE void wait_for_partials() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace jax_sample::cuda
