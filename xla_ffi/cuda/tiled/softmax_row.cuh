// The second kernel of the tiled softmax: a block a row, which runs the Rule on the row's partials.
#pragma once

#include "core/rule.h"
#include "cuda/common/cdf.cuh"
#include "cuda/tiled/early_launch.cuh"
#include "cuda/tiled/tiled_row.cuh"

namespace jax_sample::cuda {

template <class Source>
class SoftmaxRow : public TiledRow<Source> {
  using Base = TiledRow<Source>;
  using Base::block_, Base::maximum_, Base::row_;

 public:
  // Rows of the batch that have the same logits share their partials.
  JAX_SAMPLE_INLINE SoftmaxRow(const TileGrid& grid, const Problem& problem, uint32_t number,
                               ReduceStorage& storage)
      : Base(problem.logits_of<Source>(number), grid,
             problem.batch.place(number, problem.logits.axes), storage),
        partials_(grid.row_of(problem.key ? grid.cdfs : grid.softmaxes,
                              problem.batch.place(number, problem.logits.axes))) {
    wait_for_partials();
    float maximum = -kInfinity;
    Base::for_each(partials_, [&](const SoftmaxPartial& partial, uint32_t) {
      maximum = max_or_nan(maximum, partial.maximum);
    });
    maximum_ = block_.max(maximum);
  }

  JAX_SAMPLE_INLINE SortKeyOf<float> first() { return Base::first_in(partials_, 0); }

  JAX_SAMPLE_INLINE int32_t invert_cdf(const Cdf& cdf, uint64_t u) {
    return cuda::invert_cdf(block_, row_, cdf, u, [&](const TileBins& bins) {
      const TileBins own = bins.bin(threadIdx.x);
      Weight weight = 0;
#pragma unroll 1
      for (uint32_t tile = own.first; tile < own.end; ++tile) {
        weight += SoftmaxPartial(partials_[tile]).on_scale(cdf.scale).total;
      }
      return weight;
    });
  }

 private:
  const SoftmaxPartial* const partials_;  // the draw's if there is one
};

template <class Source>
__global__ void __launch_bounds__(kTileThreads, kSmThreads / kTileThreads)
    reduce_softmaxes(const TileGrid grid, const __grid_constant__ Problem problem) {
  __shared__ ReduceStorage storage;
  const Settings settings = problem.settings_of(blockIdx.x);
  SoftmaxRow<Source> row(grid, problem, blockIdx.x, storage);
  Rule<Task::kCdfOrScore, SoftmaxRow<Source>>::apply(problem, blockIdx.x, row, settings);
}

}  // namespace jax_sample::cuda
