// The heats of a large batch: a warp a tile, and only the tokens that can still win are hashed.
//
// Blocks never talk. Each takes a standard from the row's first tile, where vocabularies put their
// frequent tokens, and its warps raise that as they find better ones. A poor standard only costs
// time.
#pragma once

#include "cuda/tiled/heat.cuh"
#include "cuda/tiled/tile_queue.cuh"

namespace jax_sample::cuda {

constexpr uint32_t kHeatWarps = 4;

struct HeatsShared {
  TileQueue queues[kHeatWarps];
  Terms terms;
  int32_t standard;  // `ordered`: the best score known in the row, or under min-p its best logit
};

// One warp's work for its block. Each lane tries the heaviest of its tokens in the first tile.
template <class Logit>
JAX_SAMPLE_INLINE void open_heats(const TiledProblem& problem, const Settings& settings,
                                  const TiledRow<Logit>& row, HeatsShared& shared) {
  const WarpTile<Logit> tile(row, 0);
  const Terms terms(problem, settings);
  float best = tile.max();
  if (!terms.filtered && !terms.greedy) {
    const uint32_t token = row.first_token(0) + tile.place_of_first(tile.marks(best));
    const Noise noise = terms.noise();
    Contestant contestant(noise);
    contestant.enter(best * terms.rate, token, noise.bits(token));
    best = contestant.best_estimate();
  }
  best = warp_max(best);
  if (warp_lane() == 0) shared.terms = terms, shared.standard = ordered(__float_as_int(best));
}

template <class Logit>
class HeatRunner {
 public:
  JAX_SAMPLE_INLINE HeatRunner(const TiledRow<Logit>& row, HeatsShared& shared, uint32_t warp)
      : row_(row), terms_(shared.terms), standard_(shared.standard), queue_(shared.queues[warp]) {}

  JAX_SAMPLE_INLINE Heat run(const WarpTile<Logit>& tile, int32_t first) {
    const float max = warp_max(tile.max());
    if (terms_.greedy) return {{}, max};
    // Under min-p a score is no standard for other tiles: a later maximum may drop its token.
    const float standard = raise_standard(terms_.filtered ? max : fmaxf(bar_, least_score(max)));
    bar_ = terms_.filtered ? least_score(standard) : standard;
    const float reach = (bar_ - terms_.noise().most() * kLog2E) * terms_.logits_per_score;
    const float least = fmaxf(reach, terms_.least_kept(standard));
    if (!(max >= least)) return {{}, max};

    // A tile's counters share their upper word, but for one tile in four million: the final's.
    const uint32_t upper = (terms_.first_counter + greater(first, 0)) >> 32;
    if (upper != (terms_.first_counter + (first + kTileTokens - 1)) >> 32) {
      return {{~0u, Lead::kContested}, max, -kInfinity};
    }
    const bool may_take_all =
        !terms_.filtered && !row_.mask.present() && row_.has_all(first, kTileTokens);
    const uint32_t count = queue_.fill<WarpTile<Logit>>(tile.marks(least), may_take_all);
    return terms_.heat(row_, draw(first, upper, count), max);
  }

 private:
  static constexpr uint32_t kUnusedBits = 511;  // a uniform number takes the upper 23

  JAX_SAMPLE_INLINE float least_score(float logit) const {
    return fmaf(logit, terms_.rate, Noise::kLeast * kLog2E);
  }

  JAX_SAMPLE_INLINE float raise_standard(float value) const {
    int32_t before = 0;
    if (warp_lane() == 0) {
      // atomicMax would first gather the values of a warp, which has only one.
      asm volatile("atom.shared.max.s32 %0, [%1], %2;"
                   : "=r"(before)
                   : "r"(uint32_t(__cvta_generic_to_shared(&standard_))),
                     "r"(ordered(__float_as_int(value))));
    }
    return fmaxf(value, __int_as_float(ordered(__shfl_sync(kAllLanes, before, 0))));
  }

  // The best of the queued tokens, unless it falls short of the bar, which it raises.
  JAX_SAMPLE_INLINE Lead draw(int32_t first, uint32_t upper_counter, uint32_t count) {
    const Noise noise = terms_.noise();
    const Logit* const tile = afresh(row_.data + first);
    const uint32_t lower_counter = uint32_t(noise.first_counter) + first;
    const uint16_t* next = queue_.places + warp_lane();
    Contestant contestant(noise);
    bool entered = false;

    const auto step = [&](auto run) {
      uint32_t places[run.value], bits[run.value];
      float logits[run.value];
#pragma unroll
      for (int at = 0; at < run.value; ++at) {
        places[at] = next[at * kWarp];
        logits[at] = widen(tile[places[at]]);  // from L1, where the tile's load left it
      }
      bool hopeful = false;
#pragma unroll
      for (int at = 0; at < run.value; ++at) {
        bits[at] = random_bits(noise.key0, noise.key1, upper_counter, lower_counter + places[at]) |
                   kUnusedBits;
        hopeful |= may_reach(bar_, logits[at], terms_.rate, bits[at]);
      }
      if (__builtin_expect(__any_sync(kAllLanes, hopeful), false)) {
        entered = true;
#pragma unroll
        for (int at = 0; at < run.value; ++at) {
          const bool queued = next + at * kWarp < queue_.places + count;
          contestant.enter(queued ? logits[at] * terms_.rate : -kInfinity, first + places[at],
                           bits[at]);
        }
        bar_ = fmaxf(bar_, warp_max(contestant.best_estimate()));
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
    return entered ? warp_reduce<Max>(contestant.lead()) : Lead{};
  }

  // False only if a token's noise leaves it clearly short of `score`. The noise is at most
  // -log2(tail), and with the unused bits set, the tail is at least ~bits / 2^32.
  static JAX_SAMPLE_INLINE bool may_reach(float score, float logit, float rate, uint32_t bits) {
    return ~bits <= __float2uint_ru(fast_exp2(fmaf(logit, rate, Lead::kWholeTail - score)));
  }

  const TiledRow<Logit>& row_;
  const Terms& terms_;
  int32_t& standard_;
  TileQueue& queue_;
  float bar_ = -kInfinity;  // a score that some token has, or is sure to beat
};

// A ninth block on each processor hides more of the openings, where a tile leaves the registers.
template <class Logit>
__global__ void __launch_bounds__(kHeatWarps* kWarp, sizeof(Logit) == 2 ? 9 : 8)
    warp_heats(const __grid_constant__ TiledProblem problem) {
  __shared__ HeatsShared shared;
  let_final_start();
  // The shuffle tells the compiler that all lanes agree.
  const uint32_t number = blockIdx.y, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const TiledRow<Logit> row(problem, number);
  if (warp == 0) open_heats(problem, problem.settings_of(number), row, shared);

  const uint32_t end = lesser((blockIdx.x + 1) * problem.block_tiles, problem.tiles);
  uint32_t at = blockIdx.x * problem.block_tiles + warp;
  if (at >= end) return;  // the barrier goes on without this warp
  WarpTile<Logit> tile(row, at);
  __syncthreads();
  HeatRunner<Logit> runner(row, shared, warp);
  while (true) {
    const Heat heat = runner.run(tile, row.first_token(at));
    if (warp_lane() == 0) heats_of(problem, number)[at] = heat;
    if ((at += kHeatWarps) >= end) return;
    tile = WarpTile<Logit>(row, at);
  }
}

}  // namespace jax_sample::cuda
