// The second kernel of the tiled softmax: a block a row, which runs the Rule on the row's partials.
#pragma once

#include "core/rule.h"
#include "cuda/common/cdf.cuh"
#include "cuda/common/early_launch.cuh"
#include "cuda/tiled/first_tokens.cuh"
#include "cuda/tiled/tiled_row.cuh"

namespace jax_sample::cuda {

// Every warp repeats the steps between the reductions, so a small block wastes the least.
constexpr uint32_t kSoftmaxRowThreads = kLeastBlockThreads;

template <class Source>
class SoftmaxRow : public TiledRow<Source, kSoftmaxRowThreads> {
  using Base = TiledRow<Source, kSoftmaxRowThreads>;
  using Base::block_, Base::maximum_, Base::row_;

 public:
  // `u` is the row's random number, if it draws.
  JAX_SAMPLE_INLINE SoftmaxRow(const Source& row, const TileGrid& grid, uint32_t logit_row,
                               uint64_t u, ReduceStorage& storage)
      : Base(row, grid, logit_row, storage),
        partials_(grid.row_of(grid.cdfs ? grid.cdfs : grid.softmaxes, logit_row)),
        u_(u) {
    wait_for_last_kernel();
    float maximum = -kInfinity;
    Base::for_each(partials_, [&](const SoftmaxPartial& partial, uint32_t) {
      maximum = max_or_nan(maximum, partial.maximum);
    });
    maximum_ = block_.max(maximum);
  }

  JAX_SAMPLE_INLINE SortKeyOf<float> first() { return Base::first_in(partials_, 0); }

  JAX_SAMPLE_INLINE int32_t invert_cdf(const Cdf& cdf, uint64_t /*the same as u_*/) {
    return cuda::invert_cdf(block_, row_, cdf, u_, [&](const TileBins& bins) {
      const TileBins own = bins.bin(threadIdx.x);
      Weight weight = 0;
#pragma unroll 1
      for (uint32_t tile = own.first; tile < own.end; ++tile) {
        weight += SoftmaxPartial(partials_[tile]).on_scale(cdf.scale).total;
      }
      return weight;
    });
  }

  template <class Emit>
  JAX_SAMPLE_INLINE void list_first(int32_t count, ListOrder, const Scale<float>&, Emit emit) {
    list_from_tiles<kSoftmaxRowThreads>(row_, partials_, Base::tiles_, count, emit);
  }

 private:
  const SoftmaxPartial* const partials_;  // the draw's if there is one
  const uint64_t u_;
};

template <class Source, bool kTokenOnly>
__global__ void __launch_bounds__(kSoftmaxRowThreads, 8)
    reduce_softmaxes(const TileGrid grid, const __grid_constant__ Problem problem) {
  __shared__ ReduceStorage storage;
  const uint32_t number = blockIdx.x;
  Settings settings;
  Source logits;
  uint32_t logit_row;  // Rows of the batch that have the same logits share their partials.
  uint64_t u;          // This is hashed while the partials are still being made.
  grid.with_layout([&](auto flat) {
    settings = problem.settings_of<flat.value>(number);
    logits = problem.logits_of<Source, flat.value>(number);
    logit_row = problem.batch.place<flat.value>(number, problem.logits.axes);
    u = problem.noise_of<flat.value>(number, settings).cdf_uniform();
  });
  SoftmaxRow<Source> row(logits, grid, logit_row, u, storage);
  Rule<Task::kCdfOrScore, SoftmaxRow<Source>>::template apply<kTokenOnly>(problem, number, row,
                                                                          settings);
}

}  // namespace jax_sample::cuda
