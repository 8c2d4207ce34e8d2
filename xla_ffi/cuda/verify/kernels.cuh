// The kernels that follow the rows' statistics: one finds where each sequence stops, one goes over
// that position's row tile by tile, and one writes the tokens.
#pragma once

#include <new>

#include "core/residual.h"
#include "cuda/common/cdf.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/tiled/early_launch.cuh"
#include "cuda/tiled/tile_queue.cuh"

namespace jax_sample::cuda {

constexpr uint32_t kMostSequenceThreads = 512, kResidualWarps = 4;
static_assert(sizeof(Residual) <= sizeof(SequenceState::residual));

// Queues the tile's tokens that `cut` keeps, and a few more, and returns their number. For a Gumbel
// draw it then drops those whose noise cannot take them to `score`, which are nearly all.
template <class Stored>
JAX_SAMPLE_INLINE uint32_t queue_tile(const Verification& v, const Residual& residual,
                                      uint32_t tile, SortKeyOf<float> cut, float score,
                                      TileQueue& queue) {
  using Tile = WarpTile<LogitSource<Stored, OptionalSoftCap>>;
  const auto row = residual.target.unedited().as<Stored>();
  const Edits& edits = residual.target.edits();
  const uint32_t start = tile * kTileTokens;
  uint32_t marks =
      Tile::by_index(row, tile).marks(row.transform.stored_threshold(Order<float>::value(cut)));
  if (edits.count) marks |= Tile::marks_in(edits.bits(), start);
  const uint32_t count = queue.fill<Tile>(marks, /*may_take_all=*/false);
  if (v.tile_weights) return count;

  constexpr int kRun = 2;  // Hashes that run side by side hide each other's latency.
  uint32_t passed = 0;
#pragma unroll 1
  for (uint32_t first = warp_lane(); first - warp_lane() < count; first += kRun * kWarp) {
    uint32_t places[kRun];
    bool passes[kRun];
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      places[at] = queue.places[min(first + at * kWarp, count - 1)];
      const uint32_t token = start + places[at];
      const bool may_win = residual.may_win(score, row.load(row.data + token), token);
      // An edit may have raised the stored logit.
      passes[at] = (may_win | edits.has(token)) & (first + at * kWarp < count);
    }
    __syncwarp();
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      const uint32_t lanes = __ballot_sync(kAllLanes, passes[at]);
      if (passes[at]) queue.places[passed + __popc(lanes & ((1u << warp_lane()) - 1))] = places[at];
      passed += __popc(lanes);
    }
  }
  __syncwarp();
  return passed;
}

// A warp's work on one tile. A Gumbel draw raises the sequence's best candidate. Other warps do
// that meanwhile, which changes how much this one can skip, and not which candidate is the best.
JAX_SAMPLE_INLINE void draw_in_tile(const Verification& v, uint32_t number,
                                    const Residual& residual, uint32_t tile, TileQueue& queue) {
  auto* shared_best = reinterpret_cast<unsigned long long*>(&v.states[number].best);
  const Candidate known = __shfl_sync(kAllLanes, __ldcv(shared_best), 0);
  const bool cdf = v.tile_weights;
  const SortKeyOf<float> cut =
      cdf ? residual.target.cut() : max(residual.target.cut(), residual.reach(Draw::score(known)));
  const auto fill = [&](auto stored) {
    return queue_tile<decltype(stored)>(v, residual, tile, cut, Draw::score(known), queue);
  };
  const uint32_t count = v.target.type == LogitType::kFloat32   ? fill(float{})
                         : v.target.type == LogitType::kFloat16 ? fill(Float16{})
                                                                : fill(BFloat16{});
  if (count == 0 && !cdf) return;
  Candidate best = known;
  Weight weight = 0;
#pragma unroll 1
  for (uint32_t at = warp_lane(); at < count; at += kWarp) {
    const int32_t token = tile * kTileTokens + queue.places[at];
    const float logit = residual.target.kept_logit(token);
    if (cdf) {
      weight += residual.weight(logit, token);
    } else {
      best = residual.consider(best, logit, token);
    }
  }
  best = warp_reduce<Max>(best), weight = warp_reduce<Sum>(weight);
  if (warp_lane() != 0) return;
  if (cdf) v.tile_weights[uint64_t(number) * v.tiles + tile] = weight;
  if (best > known) atomicMax(shared_best, best);
}

// A block a sequence.
__global__ void __launch_bounds__(kMostSequenceThreads, 2)
    find_stops(const __grid_constant__ Verification v) {
  __shared__ ReduceStorage storage;
  Block block(storage);
  let_next_kernel_start();
  const Sequence sequence(v, blockIdx.x);
  wait_for_last_kernel();
  // This is twice the first position that is not accepted, plus 1 if that position is invalid.
  uint32_t first = ~0u;
  for (uint32_t at = threadIdx.x; at <= sequence.length() && first == ~0u; at += blockDim.x) {
    const Sequence::Verdict verdict = sequence.judge(at);
    if (verdict != Sequence::Verdict::kAccepted)
      first = 2 * at + (verdict == Sequence::Verdict::kInvalid);
  }
  first = block.reduce<Min>(first);
  const int32_t stop = first % 2 ? -1 : int32_t(first / 2);

  // The next kernel copies the whole state, so none of it may stay unwritten.
  SequenceState& state = v.states[blockIdx.x];
  if (threadIdx.x < sizeof state / sizeof(uint4))
    reinterpret_cast<uint4*>(&state)[threadIdx.x] = {};
  __syncthreads();

  // Likely tokens crowd at the start of a row. Their best score lets the tiles skip most others.
  Candidate best = Residual::worst();
  if (stop >= 0) {
    const Residual residual(sequence, stop);
    if (threadIdx.x == 0) new (state.residual) Residual(residual);
    if (!v.tile_weights)
      best = residual.consider(best, residual.target.kept_logit(threadIdx.x), threadIdx.x);
  }
  best = block.reduce<Max>(best);
  if (threadIdx.x == 0) state.best = best, state.stop = stop;
}

// The warps of `sequence_blocks` blocks share the tiles of one sequence.
__global__ void __launch_bounds__(kResidualWarps* kWarp, 8)
    draw_in_tiles(const __grid_constant__ Verification v, uint32_t sequence_blocks) {
  __shared__ TileQueue queues[kResidualWarps];
  let_next_kernel_start();
  const uint32_t number = blockIdx.x / sequence_blocks;
  wait_for_last_kernel();

  // In shared memory it takes no registers, and one load replaces the chain that made it.
  __shared__ SequenceState state;
  if (threadIdx.x < sizeof state / sizeof(uint4)) {
    const auto* stored = reinterpret_cast<const uint4*>(v.states + number);
    reinterpret_cast<uint4*>(&state)[threadIdx.x] = stored[threadIdx.x];
  }
  __syncthreads();
  if (state.stop < 0) return;
  const Residual& residual = *reinterpret_cast<const Residual*>(state.residual);
  // The shuffle tells the compiler that all lanes agree.
  const uint32_t warp = blockIdx.x % sequence_blocks * kResidualWarps +
                        __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
#pragma unroll 1
  for (uint32_t tile = warp; tile < v.tiles; tile += sequence_blocks * kResidualWarps) {
    draw_in_tile(v, number, residual, tile, queues[warp % kResidualWarps]);
  }
}

// A block a sequence.
__global__ void __launch_bounds__(kMostSequenceThreads, 2)
    write_tokens(const __grid_constant__ Verification v) {
  __shared__ ReduceStorage storage;
  Block block(storage);
  const uint32_t number = blockIdx.x;
  const Sequence sequence(v, number);
  wait_for_last_kernel();
  SequenceState* state = v.states + number;
  const int32_t stop = __ldcv(&state->stop);
  if (stop < 0) return sequence.write(stop, -1, threadIdx.x, blockDim.x);

  const Weight* tile_weights = v.tile_weights + uint64_t(number) * v.tiles;
  const auto weigh = [&](const TileBins& bins) {
    Weight weight = 0;
#pragma unroll 1
    for (uint32_t tile = bins.first; tile < bins.end; ++tile) weight += __ldcv(tile_weights + tile);
    return weight;
  };
  bool found = __ldcv(&state->best) != Residual::worst();
  if (found) {
    const int32_t token = Order<float>::index(__ldcv(&state->best));
    return sequence.write(stop, token, threadIdx.x, blockDim.x);
  }
  for (uint32_t tile = threadIdx.x; v.tile_weights && tile < v.tiles; tile += blockDim.x) {
    found |= weigh({tile, tile + 1}) != 0;
  }
  Residual residual(sequence, stop);
  if (!block.count(found)) {
    // The residual is empty. That is so rare that this block goes over the row again by itself.
    __shared__ TileQueue queues[kMostSequenceThreads / kWarp];
    residual.ignore_draft();
#pragma unroll 1
    for (uint32_t tile = threadIdx.x / kWarp; tile < v.tiles; tile += blockDim.x / kWarp) {
      draw_in_tile(v, number, residual, tile, queues[threadIdx.x / kWarp]);
    }
    __syncthreads();
  }
  const int32_t token =
      v.tile_weights
          ? invert_cdf(block, residual, residual, residual.noise.cdf_uniform(),
                       [&](const TileBins& bins) { return weigh(bins.bin(threadIdx.x)); })
          : Order<float>::index(__ldcv(&state->best));
  sequence.write(stop, token, threadIdx.x, blockDim.x);
}

}  // namespace jax_sample::cuda
