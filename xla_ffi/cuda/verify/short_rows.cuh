// All that follows the statistics of short rows, in one kernel. A sequence has part of a warp.
#pragma once

#include "core/residual.h"
#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

constexpr uint32_t kShortSequenceThreads = 128;

__global__ void __launch_bounds__(kShortSequenceThreads)
    verify_short_rows(const __grid_constant__ Verification v, uint32_t log2_lanes) {
  const uint32_t lanes = 1 << log2_lanes, lane = threadIdx.x % lanes;
  const uint64_t number =
      (uint64_t(blockIdx.x) * kShortSequenceThreads + threadIdx.x) >> log2_lanes;
  if (number >= v.sequences.batch.rows) return;
  const uint32_t own_lanes = kAllLanes >> (kWarp - lanes) << (warp_lane() - lane);

  const Sequence sequence(v, number);
  uint32_t stop = 0;
  Position::Verdict verdict;
#pragma unroll 1
  while ((verdict = Position(sequence, stop).judge()) == Position::Verdict::kAccepted) ++stop;
  if (verdict == Position::Verdict::kInvalid) return sequence.write(-1, -1, lane, lanes);

  // The second round is for an empty residual.
  Residual residual = Residual::at(sequence, stop);
  Candidate best = Residual::worst();
#pragma unroll 1
  for (int round = 0; round < 2 && best == Residual::worst(); ++round, residual.ignore_draft()) {
#pragma unroll 1
    for (int32_t token = lane; token < residual.size; token += lanes) {
      best = residual.consider(best, residual.target.kept_logit(token), token);
    }
    for (uint32_t distance = 1; distance < lanes; distance *= 2) {
      best = max(best, __shfl_xor_sync(own_lanes, best, distance));
    }
  }
  sequence.write(stop, Order<float>::index(best), lane, lanes);
}

}  // namespace jax_sample::cuda
