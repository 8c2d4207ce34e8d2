// The second kernel of a plain score whose rows have few tiles. A block a row would take longer
// than the first kernel does, so a row gets one thread.
#pragma once

#include "core/any_logits.h"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/plain_score.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/tiled/partial.cuh"

namespace jax_sample::cuda {

constexpr uint32_t kMostFewTiles = 8, kFewTilesThreads = 64;

class FewTilesRow {
 public:
  static constexpr bool kSelects = false;

  JAX_SAMPLE_INLINE FewTilesRow(const Problem& p, const TileGrid& grid, uint32_t number)
      : logits_(p, number) {
    const uint32_t logit_row = p.batch.place</*kFlat=*/true>(number, p.logits.axes);
    const SoftmaxPartial* const stored = grid.row_of(grid.softmaxes, logit_row);
    wait_for_last_kernel();
#pragma unroll
    for (uint32_t tile = 0; tile < kMostFewTiles; ++tile) {
      partials_[tile] =
          tile < indexed_tiles(logits_.size) ? stored[tile] : SoftmaxPartial{-kInfinity};
      maximum_ = max_or_nan(maximum_, partials_[tile].maximum);
    }
  }

  JAX_SAMPLE_INLINE uint32_t lane() const { return 0; }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return 1; }
  JAX_SAMPLE_INLINE float at(int32_t token) const { return logits_.at(token); }
  JAX_SAMPLE_INLINE float maximum() const { return maximum_; }

  JAX_SAMPLE_INLINE SoftmaxSums softmax_sums(const Scale<float>& scale, SoftmaxExtras) const {
    SoftmaxSums sums = {};
#pragma unroll
    for (const SoftmaxPartial& partial : partials_) sums = sums + partial.on_scale(scale);
    return sums;
  }

 private:
  const AnyLogits<float> logits_;
  SoftmaxPartial partials_[kMostFewTiles];
  float maximum_ = -kInfinity;
};

static __global__ void __launch_bounds__(kFewTilesThreads)
    score_few_tiles(const TileGrid grid, const __grid_constant__ Problem problem) {
  const uint32_t number = blockIdx.x * kFewTilesThreads + threadIdx.x;
  if (number >= problem.batch.rows) return;
  const Settings settings = plain_score_settings(problem, number);
  FewTilesRow row(problem, grid, number);
  write_plain_score(problem, number, row, settings);
}

}  // namespace jax_sample::cuda
