// What the Rule's two views of a tiled row have in common. One block works on the row, and reads
// mostly the partials that its tiles have left.
#pragma once

#include "core/row_state.h"
#include "cuda/common/tile.cuh"
#include "cuda/tiled/partial.cuh"

namespace jax_sample::cuda {

template <class Source, uint32_t kThreads>
class TiledRow {
 public:
  using Value = float;
  using SortKey = SortKeyOf<float>;
  static constexpr bool kSelects = false;

  JAX_SAMPLE_INLINE uint32_t lane() const { return threadIdx.x; }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return kThreads; }
  JAX_SAMPLE_INLINE float at(int32_t token) const { return row_.at(token); }
  JAX_SAMPLE_INLINE PlainRowState<float>& state() { return state_; }
  JAX_SAMPLE_INLINE float maximum() const { return maximum_; }

  // The first kernel has made the partials at this scale's temperature, with the extras wanted.
  JAX_SAMPLE_INLINE SoftmaxSums softmax_sums(const Scale<float>& scale, SoftmaxExtras) {
    SoftmaxSums own = {};
    for_each(softmaxes_,
             [&](const SoftmaxPartial& partial, uint32_t) { own = own + partial.on_scale(scale); });
    return block_.reduce<Sum>(own);
  }

 protected:
  JAX_SAMPLE_INLINE TiledRow(const Source& row, const TileGrid& grid, uint32_t partials_row,
                             ReduceStorage& storage)
      : row_(row),
        softmaxes_(grid.row_of(grid.softmaxes, partials_row)),
        tiles_(grid.tiles),
        block_(storage, kThreads) {}

  template <class Partial, class Visit>
  JAX_SAMPLE_INLINE void for_each(const Partial* partials, Visit visit) const {
#pragma unroll 1
    for (uint32_t tile = threadIdx.x; tile < tiles_; tile += kThreads) {
      visit(Partial(partials[tile]), tile);
    }
  }

  // The row's first token is in the first tile that has its maximum. Tile 0 starts at `origin`.
  template <class Partial>
  JAX_SAMPLE_INLINE SortKey first_in(const Partial* partials, int32_t origin) {
    uint32_t first_tile = ~0u, first = kLastIndex;
    for_each(partials, [&](const Partial& partial, uint32_t tile) {
      if (partial.maximum == maximum_) first_tile = min(first_tile, tile);
    });
    const BlockTile<Source, kThreads> tile(row_,
                                           origin + block_.reduce<Min>(first_tile) * kTileTokens);
#pragma unroll
    for (int at = 0; at < tile.kTokens; ++at) {
      if (tile.logits[at] == maximum_) first = min(first, tile.token(at));
    }
    return Order<float>::sort_key(maximum_, block_.reduce<Min>(first));
  }

  const Source row_;
  const SoftmaxPartial* const softmaxes_;
  const uint32_t tiles_;
  Block block_;
  PlainRowState<float> state_;
  float maximum_;
};

}  // namespace jax_sample::cuda
