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

// A warp's share of a row: those tokens of a tile that have a bit in `marks`.
struct TileShare {
  uint32_t tile, marks = ~0u;
};

// Drops the queued tokens whose noise cannot take them to `score`, which are nearly all, and
// returns how many are left.
template <class Source>
JAX_SAMPLE_INLINE uint32_t drop_losers(const Draw draw, const Source& row, uint32_t start,
                                       float score, TileQueue& queue, uint32_t count) {
  constexpr int kRun = 4;  // Hashes that run side by side hide each other's latency.
  const auto* const tile = opaque(row.data + start);
  uint32_t passed = 0;
#pragma unroll 1
  for (uint32_t first = warp_lane(); first - warp_lane() < count; first += kRun * kWarp) {
    uint32_t places[kRun];
    float stored[kRun];
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      places[at] = queue.places[min(first + at * kWarp, count - 1)];
      stored[at] = widen(tile[places[at]]);
    }
    if (!row.transform.is_identity()) {
#pragma unroll
      for (float& logit : stored) logit = row.transform(logit);
    }
    uint32_t passes = 0;
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      const float u = draw.noise.uniform(start + places[at]);
      passes |= draw.may_reach(score, stored[at], float(bit_cast<int32_t>(draw.noise.tail(u))))
                << at;
    }
    if (__builtin_expect(!__any_sync(kAllLanes, passes), true)) continue;
    __syncwarp();
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      const bool stays = passes >> at & 1 && first + at * kWarp < count;
      const uint32_t lanes = __ballot_sync(kAllLanes, stays);
      if (stays) queue.places[passed + __popc(lanes & ((1u << warp_lane()) - 1))] = places[at];
      passed += __popc(lanes);
    }
  }
  __syncwarp();
  return passed;
}

// Queues the tokens that `cut` keeps, and a few more, and returns their number. For a Gumbel draw
// it leaves out most of those that cannot reach `score`.
template <class Stored>
JAX_SAMPLE_INLINE uint32_t queue_tile(const Verification& v, const Residual& residual,
                                      TileShare share, SortKeyOf<float> cut, float score,
                                      TileQueue& queue) {
  using Tile = WarpTile<LogitSource<Stored, OptionalSoftCap>>;
  const auto row = residual.target.unedited().as<Stored>();
  const Edits& edits = residual.target.edits();
  const uint32_t start = share.tile * kTileTokens;
  const uint32_t edited = edits.count ? Tile::marks_in(edits.bits(), start) & share.marks : 0;
  const float least = row.transform.stored_threshold(Order<float>::value(cut));
  const uint32_t marks = Tile::by_index(row, share.tile).marks(least) & share.marks & ~edited;
  uint32_t count = queue.fill<Tile>(marks, /*may_take_all=*/false);
  if (!v.tile_weights) count = drop_losers(residual, row, start, score, queue, count);
  if (!edits.count) return count;

  // An edit may have raised the stored logit, so all the edited tokens are queued.
  const uint32_t own = __popc(edited), through_mine = warp_inclusive_sum(own);
  uint16_t* next = queue.places + count + (through_mine - own);
#pragma unroll 1
  for (uint32_t left = edited; left; left &= left - 1) *next++ = Tile::place_of_first(left);
  __syncwarp();
  return count + __shfl_sync(kAllLanes, through_mine, kWarp - 1);
}

// A warp's work on one tile. A Gumbel draw raises the sequence's best candidate. Other warps do
// that meanwhile, which changes how much this one can skip, and not which candidate is the best.
JAX_SAMPLE_INLINE void draw_in_tile(const Verification& v, uint32_t number,
                                    const Residual& residual, TileShare share, TileQueue& queue) {
  const uint32_t tile = share.tile;
  auto* shared_best = reinterpret_cast<unsigned long long*>(&v.states[number].best);
  const Candidate known = __shfl_sync(kAllLanes, __ldcv(shared_best), 0);
  const bool cdf = v.tile_weights;
  const SortKeyOf<float> cut =
      cdf ? residual.target.cut() : max(residual.target.cut(), residual.reach(Draw::score(known)));
  const auto fill = [&](auto stored) {
    return queue_tile<decltype(stored)>(v, residual, share, cut, Draw::score(known), queue);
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

// One warp does this for its block, with a position in each lane. The last is never accepted.
JAX_SAMPLE_INLINE void find_stop(const Verification& v, SequenceState& state) {
  const Sequence sequence(v, blockIdx.x);
  const Noise noise = opaque(sequence.last_draws_noise());  // That keeps it before the wait.
#pragma unroll 1
  for (uint32_t at = warp_lane();; at += kWarp) {
    Position position(sequence, min(at, sequence.length()));
    wait_for_last_kernel();
    const Position::Verdict verdict = position.judge();
    const uint32_t stopping = __ballot_sync(kAllLanes, verdict != Position::Verdict::kAccepted);
    if (warp_lane() + 1 == __ffs(stopping)) {
      state.stop = verdict == Position::Verdict::kStop ? int32_t(at) : -1;
      new (state.residual) Residual(position, noise);
    }
    if (stopping) return;
  }
}

JAX_SAMPLE_INLINE void copy_state(const SequenceState& from, SequenceState& to) {
  if (threadIdx.x >= sizeof from / sizeof(uint4)) return;
  reinterpret_cast<uint4*>(&to)[threadIdx.x] = reinterpret_cast<const uint4*>(&from)[threadIdx.x];
}

// A block a sequence.
__global__ void __launch_bounds__(kMostSequenceThreads, 1)
    find_stops(const __grid_constant__ Verification v) {
  __shared__ ReduceStorage storage;
  __shared__ SequenceState state;
  Block block(storage);
  let_next_kernel_start();
  if (threadIdx.x < kWarp) find_stop(v, state);
  wait_for_last_kernel();
  __syncthreads();

  // Likely tokens crowd at the start of a row. Their best score lets the tiles skip most others.
  Candidate best = Residual::worst();
  if (state.stop >= 0 && !v.tile_weights) {
    const Residual& residual = *reinterpret_cast<const Residual*>(state.residual);
    best = residual.consider(best, residual.target.kept_logit(threadIdx.x), threadIdx.x);
  }
  best = block.reduce<Max>(best);
  if (threadIdx.x == 0) state.best = best;
  __syncwarp();
  copy_state(state, v.states[blockIdx.x]);
}

// The warps of `sequence_blocks` blocks share the tiles of one sequence, each of which is cut into
// 2^`log2_shares` shares.
__global__ void __launch_bounds__(kResidualWarps* kWarp, 8)
    draw_in_tiles(const __grid_constant__ Verification v, uint32_t sequence_blocks,
                  uint32_t log2_shares) {
  __shared__ TileQueue queues[kResidualWarps];
  let_next_kernel_start();
  const uint32_t number = blockIdx.x / sequence_blocks;
  wait_for_last_kernel();

  // In shared memory it takes no registers, and one load replaces the chain that made it.
  __shared__ SequenceState state;
  copy_state(v.states[number], state);
  __syncthreads();
  if (state.stop < 0) return;
  const Residual& residual = *reinterpret_cast<const Residual*>(state.residual);
  // The shuffle tells the compiler that all lanes agree.
  const uint32_t warp = blockIdx.x % sequence_blocks * kResidualWarps +
                        __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
#pragma unroll 1
  for (uint32_t at = warp; at < v.tiles << log2_shares; at += sequence_blocks * kResidualWarps) {
    const uint32_t bits = 32 >> log2_shares;
    const TileShare share = {at >> log2_shares, ~0u >> (32 - bits) << at * bits % 32};
    draw_in_tile(v, number, residual, share, queues[warp % kResidualWarps]);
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
  Residual residual = Residual::at(sequence, stop);
  if (!block.count(found)) {
    // The residual is empty. That is so rare that this block goes over the row again by itself.
    __shared__ TileQueue queues[kMostSequenceThreads / kWarp];
    residual.ignore_draft();
#pragma unroll 1
    for (uint32_t tile = threadIdx.x / kWarp; tile < v.tiles; tile += blockDim.x / kWarp) {
      draw_in_tile(v, number, residual, {tile}, queues[threadIdx.x / kWarp]);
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
