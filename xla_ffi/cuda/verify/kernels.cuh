// The kernels that follow the rows' statistics. One finds where each sequence stops, one goes over
// that position's row tile by tile, and one writes the draw. Block verification has two before.
#pragma once

#include "core/block_rule.h"
#include "cuda/common/cdf.cuh"
#include "cuda/verify/draw_in_tile.cuh"
#include "cuda/verify/statistics.cuh"
#include "cuda/verify/weigh_tile.cuh"

namespace jax_sample::cuda {

constexpr uint32_t kMostSequenceThreads = 512, kResidualWarps = 4;
static_assert(sizeof(Residual) <= sizeof(SequenceState::residual));

JAX_SAMPLE_INLINE void copy_state(const SequenceState& from, SequenceState& to) {
  if (threadIdx.x >= sizeof from / sizeof(uint4)) return;
  reinterpret_cast<uint4*>(&to)[threadIdx.x] = reinterpret_cast<const uint4*>(&from)[threadIdx.x];
}

// A block's first warp judges the positions, a lane each. Meanwhile the others finish the rows.
// visit(position, its number, its verdict) returns whether the warp has seen enough.
template <class Visit>
JAX_SAMPLE_INLINE void judge_positions(const Sequence& sequence, LeftPartials left, Visit visit) {
  const Verification& v = sequence.verification();
  const uint32_t length = sequence.length();
  const auto meet = [] {
    wait_for_last_kernel();
    asm volatile("barrier.sync 1;" ::: "memory");
  };
  if (threadIdx.x >= kWarp) {
    const uint32_t targets = left.target ? length + 1 : 0,
                   rows = targets + (left.draft ? length : 0);
#pragma unroll 1
    for (uint32_t at = threadIdx.x / kWarp - 1; at < rows; at += blockDim.x / kWarp - 1) {
      const bool is_target = at < targets;
      finish_statistics(is_target ? v.target : v.draft, is_target ? left.target : left.draft,
                        is_target ? sequence.target_row(at) : sequence.draft_row(at - targets));
    }
    return meet();
  }
#pragma unroll 1
  for (uint32_t first = 0; first <= length; first += kWarp) {
    Position position(sequence, min(first + warp_lane(), length));
    if (first == 0) meet();
    const Position::Verdict verdict = position.judge();
    if (visit(position, first + warp_lane(), verdict)) return;
  }
}

// A block a sequence.
__global__ void __launch_bounds__(kMostSequenceThreads, 1)
    find_doubts(const __grid_constant__ Verification v, LeftPartials left) {
  let_next_kernel_start();
  const Sequence sequence(v, blockIdx.x);
  const BlockRule rule(sequence);
  judge_positions(sequence, left, [&](const Position& position, uint32_t at, Position::Verdict) {
    if (at <= sequence.length()) rule.record(at, position);
    return false;
  });
  __syncwarp();
  if (threadIdx.x == 0) v.states[blockIdx.x].stop = rule.find_doubts();
}

// A block a sequence. It writes all the results but the last draw.
__global__ void __launch_bounds__(kMostSequenceThreads, 1)
    find_stops(const __grid_constant__ Verification v, LeftPartials left) {
  __shared__ ReduceStorage storage;
  __shared__ SequenceState state;
  Block block(storage);
  let_next_kernel_start();
  const Sequence sequence(v, blockIdx.x);
  // The noise does not depend on the stop. `opaque` keeps it before the wait.
  const Noise noise = opaque(sequence.last_draws_noise());
  const uint32_t token = threadIdx.x;
  const float gumbel = opaque(noise.gumbel(token, noise.uniform(token)));
  judge_positions(
      sequence, left, [&](const Position& position, uint32_t at, Position::Verdict verdict) {
        bool stops = verdict != Position::Verdict::kAccepted;  // The last position always does.
        if (v.by_block) {
          const auto weight = [](const SequenceState& doubt) { return doubt.best; };
          stops = at == BlockRule(sequence).stop(v.states[blockIdx.x].stop, weight);
        }
        const uint32_t stopping = __ballot_sync(kAllLanes, stops);
        if (warp_lane() + 1 == __ffs(stopping)) {
          state.stop = verdict == Position::Verdict::kInvalid ? -1 : int32_t(at);
          Residual* const residual = new (state.residual) Residual(position, noise);
          if (v.by_block) residual->scale_target_by(v.positions[sequence.target_row(at)].survival);
        }
        return stopping != 0;
      });
  __syncthreads();

  // Likely tokens crowd at the start of a row. Their best score lets the tiles skip most others.
  Candidate best = Residual::worst();
  if (state.stop >= 0 && !v.tile_weights) {
    const Residual& residual = BlockRule::residual_of(state);
    best = residual.consider_with(gumbel, best, residual.target.kept_logit(token), token);
  }
  best = block.reduce<Max>(best);
  if (threadIdx.x == 0) state.best = best;
  __syncwarp();
  copy_state(state, v.states[blockIdx.x]);
  sequence.write(state.stop, -1, threadIdx.x, blockDim.x);
}

// The warps of `state_blocks` blocks share the tiles of one state, in `parts` parts. This calls
// visit(residual, part) for each that is this warp's.
template <class Visit>
JAX_SAMPLE_INLINE void for_each_part(const SequenceState& stored, uint32_t state_blocks,
                                     uint32_t parts, Visit visit) {
  let_next_kernel_start();
  wait_for_last_kernel();
  // In shared memory it takes no registers, and one load replaces the chain that made it.
  __shared__ SequenceState state;
  copy_state(stored, state);
  __syncthreads();
  if (state.stop < 0) return;
  // The shuffle tells the compiler that all lanes agree.
  const uint32_t warp =
      blockIdx.x % state_blocks * kResidualWarps + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
#pragma unroll 1
  for (uint32_t at = warp; at < parts; at += state_blocks * kResidualWarps)
    visit(BlockRule::residual_of(state), at);
}

// Each tile is cut into 2^`log2_shares` shares.
__global__ void __launch_bounds__(kResidualWarps* kWarp, 8)
    draw_in_tiles(const __grid_constant__ Verification v, uint32_t sequence_blocks,
                  uint32_t log2_shares) {
  __shared__ TileQueue queues[kResidualWarps];
  SequenceState& state = v.states[blockIdx.x / sequence_blocks];
  for_each_part(state, sequence_blocks, v.tiles << log2_shares,
                [&](const Residual& residual, uint32_t at) {
                  const uint32_t bits = 32 >> log2_shares;
                  const TileShare share = {at >> log2_shares, ~0u >> (32 - bits) << at * bits % 32};
                  draw_in_tile(state, residual, share, queues[threadIdx.x / kWarp]);
                });
}

// This weighs the residuals in doubt, which are at positions 1 to K - 1, or else each tile of those
// of the last draws.
__global__ void __launch_bounds__(kResidualWarps* kWarp, 8)
    weigh_tiles(const __grid_constant__ Verification v, uint32_t state_blocks, bool of_doubts) {
  const uint32_t number = blockIdx.x / state_blocks, doubts = v.draft_tokens.width - 1;
  SequenceState& state =
      of_doubts ? v.positions[number + number / doubts * 2 + 1].doubt : v.states[number];
  for_each_part(state, state_blocks, v.tiles, [&](const Residual& residual, uint32_t tile) {
    const Weight weight = weigh_tile(residual, tile);
    if (warp_lane() != 0) return;
    if (of_doubts) {
      atomicAdd(reinterpret_cast<unsigned long long*>(&state.best), weight);
    } else {
      v.tile_weights[uint64_t(number) * v.tiles + tile] = weight;
    }
  });
}

// A block a sequence.
__global__ void __launch_bounds__(kMostSequenceThreads, 2)
    write_last_draws(const __grid_constant__ Verification v) {
  __shared__ ReduceStorage storage;
  Block block(storage);
  const uint32_t number = blockIdx.x;
  const Sequence sequence(v, number);
  wait_for_last_kernel();
  SequenceState* state = v.states + number;
  const int32_t stop = __ldcv(&state->stop);
  const Candidate best = __ldcv(&state->best);
  const auto write = [&](int32_t token) {
    if (threadIdx.x == 0) v.verified_tokens.set(number, stop, token);
  };
  if (stop < 0) return;
  if (best != Residual::worst()) return write(Order<float>::index(best));

  Weight* const tile_weights = v.tile_weights + uint64_t(number) * v.tiles;
  const auto weigh = [&](const TileBins& bins) {
    Weight weight = 0;
#pragma unroll 1
    for (uint32_t tile = bins.first; tile < bins.end; ++tile) weight += __ldcv(tile_weights + tile);
    return weight;
  };
  bool found = false;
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
      if (v.tile_weights) {
        const Weight weight = weigh_tile(residual, tile);
        if (warp_lane() == 0) tile_weights[tile] = weight;
      } else {
        draw_in_tile(*state, residual, {tile}, queues[threadIdx.x / kWarp]);
      }
    }
    __syncthreads();
  }
  const int32_t token =
      v.tile_weights
          ? invert_cdf(block, residual, residual, residual.noise.cdf_uniform(),
                       [&](const TileBins& bins) { return weigh(bins.bin(threadIdx.x)); })
          : Order<float>::index(__ldcv(&state->best));
  write(token);
}

}  // namespace jax_sample::cuda
