// The heats of a large batch: a warp a tile, and only the tokens that can still win are hashed.
//
// Blocks never talk. Each takes a standard from the row's first tile, where vocabularies put their
// frequent tokens, and its warps raise that as they find better ones. A poor standard only costs
// time.
#pragma once

#include "cuda/tiled/partial.cuh"
#include "cuda/tiled/tile_queue.cuh"

namespace jax_sample::cuda {

constexpr uint32_t kWarpsPerBlock = 4;

struct BlockState {
  TileQueue queues[kWarpsPerBlock];
  DrawParams params;
  int32_t threshold;  // `ordered`: the best score known in the row, or under min-p its best logit
};

// One warp's work for its block. Each lane tries the heaviest of its tokens in the first tile.
template <class Logit>
JAX_SAMPLE_INLINE void initialize_block(const TiledProblem& problem, const Settings& settings,
                                        const TiledRow<Logit>& row, BlockState& shared) {
  const WarpTile<Logit> tile(row, 0);
  const DrawParams params(problem, settings);
  float best = tile.max();
  if (!params.filtered && !params.greedy) {
    const uint32_t token = row.first_token(0) + tile.place_of_first(tile.marks(best));
    const Noise noise = params.noise();
    ApproxArgmax argmax(noise);
    argmax.consider(best * params.rate, token, noise.bits(token));
    best = argmax.best_estimate();
  }
  best = warp_max(best);
  if (warp_lane() == 0) shared.params = params, shared.threshold = ordered(__float_as_int(best));
}

template <class Logit>
class TileDraw {
 public:
  JAX_SAMPLE_INLINE TileDraw(const TiledRow<Logit>& row, BlockState& shared, uint32_t warp)
      : row_(row),
        params_(shared.params),
        block_threshold_(shared.threshold),
        queue_(shared.queues[warp]) {}

  JAX_SAMPLE_INLINE TilePartial run(const WarpTile<Logit>& tile, int32_t first) {
    const float maximum = warp_max(tile.max());
    if (params_.greedy) return {{}, maximum};
    // Under min-p a score is no standard for other tiles: a later maximum may drop its token.
    const float threshold =
        raise_threshold(params_.filtered ? maximum : fmaxf(score_threshold_, least_score(maximum)));
    score_threshold_ = params_.filtered ? least_score(threshold) : threshold;
    const float reach =
        (score_threshold_ - params_.noise().most() * kLog2E) * params_.logits_per_score;
    const float least = fmaxf(reach, params_.least_kept(threshold));
    if (!(maximum >= least)) return {{}, maximum};

    // A tile's counters share their upper word, but for one tile in four million: the final's.
    const uint32_t upper = (params_.first_counter + max(first, 0)) >> 32;
    if (upper != (params_.first_counter + (first + kTileTokens - 1)) >> 32) {
      return {{~0u, ApproxBest::kAmbiguous}, maximum, -kInfinity};
    }
    const bool may_take_all =
        !params_.filtered && !row_.mask.present() && row_.has_all(first, kTileTokens);
    const uint32_t count = queue_.fill<WarpTile<Logit>>(tile.marks(least), may_take_all);
    return params_.partial(row_, draw(first, upper, count), maximum);
  }

 private:
  static constexpr uint32_t kUnusedBits = 511;  // a uniform number takes the upper 23

  JAX_SAMPLE_INLINE float least_score(float logit) const {
    return fmaf(logit, params_.rate, Noise::kLeast * kLog2E);
  }

  JAX_SAMPLE_INLINE float raise_threshold(float value) const {
    int32_t before = 0;
    if (warp_lane() == 0) {
      // atomicMax would first gather the values of a warp, which has only one.
      asm volatile("atom.shared.max.s32 %0, [%1], %2;"
                   : "=r"(before)
                   : "r"(uint32_t(__cvta_generic_to_shared(&block_threshold_))),
                     "r"(ordered(__float_as_int(value))));
    }
    return fmaxf(value, __int_as_float(ordered(__shfl_sync(kAllLanes, before, 0))));
  }

  // The best of the queued tokens, unless it falls short of the bar, which it raises.
  JAX_SAMPLE_INLINE ApproxBest draw(int32_t first, uint32_t upper_counter, uint32_t count) {
    const Noise noise = params_.noise();
    const Logit* const tile = opaque(row_.data + first);
    const uint32_t lower_counter = uint32_t(noise.first_counter) + first;
    const uint16_t* next = queue_.places + warp_lane();
    ApproxArgmax argmax(noise);
    bool any_considered = false;

    const auto step = [&](auto run) {
      uint32_t places[run.value], bits[run.value];
      float logits[run.value];
#pragma unroll
      for (int at = 0; at < run.value; ++at) {
        places[at] = next[at * kWarp];
        logits[at] = widen(tile[places[at]]);  // from L1, where the tile's load left it
      }
      bool may_win = false;
#pragma unroll
      for (int at = 0; at < run.value; ++at) {
        bits[at] = random_bits(noise.key0, noise.key1, upper_counter, lower_counter + places[at]) |
                   kUnusedBits;
        may_win |= may_reach(score_threshold_, logits[at], params_.rate, bits[at]);
      }
      if (__builtin_expect(__any_sync(kAllLanes, may_win), false)) {
        any_considered = true;
#pragma unroll
        for (int at = 0; at < run.value; ++at) {
          const bool queued = next + at * kWarp < queue_.places + count;
          argmax.consider(queued ? logits[at] * params_.rate : -kInfinity, first + places[at],
                          bits[at]);
        }
        score_threshold_ = fmaxf(score_threshold_, warp_max(argmax.best_estimate()));
      }
      next += run.value * kWarp;
      return run.value * kWarp;
    };

    // Several hashes side by side hide each other's latency.
    int32_t left = count;
#pragma unroll 1
    while (left > int32_t(3 * kWarp)) left -= step(Run<4>());
    if (left > int32_t(kWarp)) left -= step(Run<2>());
    if (left > 0) step(Run<1>());
    return any_considered ? warp_reduce<Max>(argmax.best()) : ApproxBest{};
  }

  // False only if a token's noise leaves it clearly short of `score`. The noise is at most
  // -log2(tail), and with the unused bits set, the tail is at least ~bits / 2^32.
  static JAX_SAMPLE_INLINE bool may_reach(float score, float logit, float rate, uint32_t bits) {
    return ~bits <= __float2uint_ru(fast_exp2(fmaf(logit, rate, ApproxBest::kWholeTail - score)));
  }

  const TiledRow<Logit>& row_;
  const DrawParams& params_;
  int32_t& block_threshold_;
  TileQueue& queue_;
  float score_threshold_ = -kInfinity;  // a score that some token has, or is sure to beat
};

// A ninth block on each processor hides more of the openings, where a tile leaves the registers.
template <class Logit>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarp, sizeof(Logit) == 2 ? 9 : 8)
    warp_partials(const __grid_constant__ TiledProblem problem) {
  __shared__ BlockState shared;
  let_reduction_start();
  // The shuffle tells the compiler that all lanes agree.
  const uint32_t number = blockIdx.y, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const TiledRow<Logit> row(problem, number);
  if (warp == 0) initialize_block(problem, problem.settings_of(number), row, shared);

  const uint32_t end = min((blockIdx.x + 1) * problem.block_tiles, problem.tiles);
  uint32_t at = blockIdx.x * problem.block_tiles + warp;
  if (at >= end) return;  // the barrier goes on without this warp
  WarpTile<Logit> tile(row, at);
  __syncthreads();
  TileDraw<Logit> tile_draw(row, shared, warp);
  while (true) {
    const TilePartial partial = tile_draw.run(tile, row.first_token(at));
    if (warp_lane() == 0) partials_of(problem, number)[at] = partial;
    if ((at += kWarpsPerBlock) >= end) return;
    tile = WarpTile<Logit>(row, at);
  }
}

}  // namespace jax_sample::cuda
