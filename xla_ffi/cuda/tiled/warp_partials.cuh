// The partial draws of a large batch: a warp a tile, and only the tokens that can still win are
// hashed.
//
// A token can be left out if even the highest noise would leave it below a threshold, which is a
// score that some other token of the row has. Blocks exchange nothing. Each takes its first
// threshold from the row's first tile, where vocabularies put their frequent tokens, and its warps
// raise that as they find better scores. A low threshold costs time, and changes no result.
#pragma once

#include "cuda/common/early_launch.cuh"
#include "cuda/tiled/draw_params.cuh"
#include "cuda/tiled/tile_queue.cuh"

namespace jax_sample::cuda {

struct BlockState {
  TileQueue queues[kWarpsPerBlock];
  DrawParams params;
  // The best score that the block knows of, as `ordered` bits. Under min-p it is the highest logit
  // instead, because a later maximum may drop the token that has the best score.
  int32_t threshold;
};

template <Task kTask, class Source>
JAX_SAMPLE_INLINE WarpTile<Source> load_tile(const Source& row, uint32_t number) {
  if constexpr (kTask == Task::kLogprobs) return WarpTile<Source>::by_index(row, number);
  return WarpTile<Source>::aligned(row, tile_origin<kTask>(row) + number * kTileTokens);
}

// One warp does this for its block. Each lane scores the heaviest of its tokens in the first tile.
template <class Source>
JAX_SAMPLE_INLINE void initialize_block(const Problem& problem, uint32_t number, const Source& row,
                                        BlockState& shared) {
  const Settings settings = problem.settings_of</*kFlat=*/true>(number);
  const int32_t start = tile_origin<Task::kSample>(row);
  const auto tile = WarpTile<Source>::aligned(row, start);
  const DrawParams params(problem, number, settings);
  const float stored = tile.stored_max();
  float best = row.transform(stored);
  if (!params.filtered && !params.greedy) {
    const uint32_t token = start + tile.place_of_first(tile.marks(stored));
    const Noise noise = params.noise();
    ApproxArgmax argmax(noise);
    argmax.consider(best * params.rate, token, noise.bits(token));
    best = argmax.best_estimate();
  }
  best = warp_max(best);
  if (warp_lane() == 0) shared.params = params, shared.threshold = ordered(__float_as_int(best));
}

// One warp's draws, in each of its tiles in turn.
template <class Source>
class TileDraw {
 public:
  JAX_SAMPLE_INLINE TileDraw(const Source& row, BlockState& shared, uint32_t warp)
      : row_(row),
        params_(shared.params),
        block_threshold_(shared.threshold),
        queue_(shared.queues[warp]) {}

  JAX_SAMPLE_INLINE DrawPartial run(const WarpTile<Source>& tile, int32_t start, float maximum) {
    if (params_.greedy) return {{}, maximum};
    const float threshold =
        raise_threshold(params_.filtered ? maximum : fmaxf(score_threshold_, least_score(maximum)));
    score_threshold_ = params_.filtered ? least_score(threshold) : threshold;
    const float reach =
        (score_threshold_ - params_.noise().most() * kLog2E) * params_.logits_per_score;
    const float least = fmaxf(reach, params_.least_kept(threshold));
    if (!(maximum >= least)) return {{}, maximum};

    // The loop below counts in 32 bits, and takes the upper half of the 64-bit counter to be the
    // same for the whole tile. It changes inside one tile in four million. Such a tile reports an
    // ambiguous best at the highest level, so that the reduction draws from it with exact scores.
    const uint64_t counter = params_.noise().first_counter;
    const uint32_t upper = (counter + max(start, 0)) >> 32;
    if (upper != (counter + (start + kTileTokens - 1)) >> 32) {
      return {{~0u, ApproxBest::kAmbiguous}, maximum, -kInfinity};
    }
    const bool may_take_all =
        !params_.filtered && !row_.mask.present() && has_all(row_, start, kTileTokens);
    const uint32_t marks = tile.marks(row_.transform.stored_threshold(least));
    const uint32_t count = queue_.fill<WarpTile<Source>>(marks, may_take_all);
    return params_.partial(row_, draw(start, upper, count), maximum);
  }

 private:
  JAX_SAMPLE_INLINE float least_score(float logit) const {
    return fmaf(logit, params_.rate, Noise::kLeast * kLog2E);
  }

  // Raises the block's threshold to `value`, and returns what it then is.
  JAX_SAMPLE_INLINE float raise_threshold(float value) const {
    int32_t before = 0;
    if (warp_lane() == 0) {
      // atomicMax would first reduce the values of the warp, of which there is only one here.
      asm volatile("atom.shared.max.s32 %0, [%1], %2;"
                   : "=r"(before)
                   : "r"(uint32_t(__cvta_generic_to_shared(&block_threshold_))),
                     "r"(ordered(__float_as_int(value))));
    }
    return fmaxf(value, __int_as_float(ordered(__shfl_sync(kAllLanes, before, 0))));
  }

  // The best of the queued tokens, unless it falls short of the threshold. It also raises that.
  JAX_SAMPLE_INLINE ApproxBest draw(int32_t start, uint32_t upper_counter, uint32_t count) {
    const Noise noise = params_.noise();
    const auto* const tile = opaque(row_.data + start);
    const uint32_t lower_counter = uint32_t(noise.first_counter) + start;
    const uint16_t* next = queue_.places + warp_lane();
    ApproxArgmax argmax(noise);
    bool any_considered = false;

    const auto step = [&](auto run) {
      uint32_t places[run.value], bits[run.value];
      float logits[run.value];
#pragma unroll
      for (int at = 0; at < run.value; ++at) {
        places[at] = next[at * kWarp];
        logits[at] = row_.load(tile + places[at]);  // from L1, where the tile's load left it
      }
      bool may_win = false;
#pragma unroll
      for (int at = 0; at < run.value; ++at) {
        bits[at] = noise.bits_at(upper_counter, lower_counter + places[at]);
        may_win |= argmax.may_reach(score_threshold_, logits[at], params_.rate, bits[at]);
      }
      if (__builtin_expect(__any_sync(kAllLanes, may_win), false)) {
        any_considered = true;
#pragma unroll
        for (int at = 0; at < run.value; ++at) {
          const bool queued = next + at * kWarp < queue_.places + count;
          argmax.consider(queued ? logits[at] * params_.rate : -kInfinity, start + places[at],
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

  const Source& row_;
  const DrawParams& params_;
  int32_t& block_threshold_;
  TileQueue& queue_;
  float score_threshold_ = -kInfinity;  // a score that some token has, or is sure to beat
};

// A tile of 16-bit logits leaves the registers for a ninth block on each SM, which hides more of
// the time that blocks spend on their start. Turing's SMs hold only eight.
template <class Source, Task kTask>
constexpr int kBlocksPerSm =
#if __CUDA_ARCH__ >= 800
    kTask == Task::kSample && Source::kPlain && sizeof(typename Source::Stored) == 2 ? 9 : 8;
#else
    8;
#endif

template <class Source, Task kTask>
__global__ void __launch_bounds__(kPartialThreads, kBlocksPerSm<Source, kTask>)
    warp_partials(const TileGrid grid, const __grid_constant__ Problem problem) {
  __shared__ BlockState shared;
  let_next_kernel_start();
  // The shuffle tells the compiler that all lanes agree.
  const uint32_t number = blockIdx.y, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const Source row = problem.logits_of<Source, /*kFlat=*/true>(number);
  if (warp == 0) initialize_block(problem, number, row, shared);

  const uint32_t end = min((blockIdx.x + 1) * grid.block_tiles, grid.tiles);
  uint32_t at = blockIdx.x * grid.block_tiles + warp;
  if (at >= end) return;  // The barrier goes on without this warp.
  WarpTile<Source> tile = load_tile<kTask>(row, at);
  __syncthreads();
  TileDraw<Source> tile_draw(row, shared, warp);
  while (true) {
    const float maximum = tile.maximum();
    if constexpr (kTask == Task::kLogprobs)
      write_softmax(grid, problem, number, at, tile, maximum, shared.params);
    const DrawPartial partial =
        tile_draw.run(tile, tile_origin<kTask>(row) + at * kTileTokens, maximum);
    if (warp_lane() == 0) grid.row_of(grid.draws, number)[at] = partial;
    if ((at += kWarpsPerBlock) >= end) return;
    tile = load_tile<kTask>(row, at);
  }
}

}  // namespace jax_sample::cuda
