// A row's first few tokens, from the maxima of its tiles.
//
// The first n tokens lie in the n tiles whose maxima rank first, because any other tile has n
// maxima ranked before all of its tokens. The block's warps read those tiles side by side.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/tuning.h"

namespace jax_sample::cuda {

// The greatest keys that a warp has seen. Lane i holds number i, or 0 while there is none.
class WarpList {
 public:
  JAX_SAMPLE_INLINE explicit WarpList(int32_t count) : count_(count) {}

  JAX_SAMPLE_INLINE SortKeyOf<float> own() const { return own_; }
  JAX_SAMPLE_INLINE SortKeyOf<float> at(int32_t position) const {
    return __shfl_sync(kAllLanes, own_, position);
  }

  // Every lane offers a key, or 0. They go in from the greatest down, so at most `count` do.
  JAX_SAMPLE_INLINE void offer(SortKeyOf<float> key) {
#pragma unroll 1
    while (__any_sync(kAllLanes, key > last_)) {
      const SortKeyOf<float> best = warp_reduce<Max>(key),
                             above = __shfl_up_sync(kAllLanes, own_, 1);
      if (best > own_) own_ = warp_lane() == 0 ? best : min(best, above);
      if (key == best) key = 0;
      last_ = at(count_ - 1);
    }
  }

 private:
  const int32_t count_;
  SortKeyOf<float> own_ = 0, last_ = 0;
};

// Calls emit(position, key) once for each of the first `count` tokens. A block may do this once.
template <uint32_t kThreads, class Source, class Emit>
JAX_SAMPLE_INLINE void list_from_tiles(const Source& row, const SoftmaxPartial* partials,
                                       uint32_t tiles, int32_t count, Emit emit) {
  static_assert(tuning::kMostTiledTopN <= kWarp);
  using SortKey = SortKeyOf<float>;
  using Tile = WarpTile<Source>;

  // Every warp chooses the same tiles, which is quicker than to pass them on.
  WarpList chosen(count);
#pragma unroll 1
  for (uint32_t tile = warp_lane(); tile - warp_lane() < tiles; tile += kWarp) {
    chosen.offer(tile < tiles ? Order<float>::sort_key(partials[tile].maximum, tile * kTileTokens)
                              : 0);
  }
  const SortKey last_tile = chosen.at(count - 1);
  const float least = last_tile ? Order<float>::value(last_tile) : -kInfinity;

  WarpList first(count);
#pragma unroll 1
  for (int32_t rank = threadIdx.x / kWarp; rank < min<int32_t>(count, tiles);
       rank += kThreads / kWarp) {
    const int32_t start = Order<float>::index(chosen.at(rank));
    const Tile tile = Tile::by_index(row, start / kTileTokens);
    uint32_t marks = tile.marks(row.transform.stored_threshold(least));
    if (__any_sync(kAllLanes, __popc(marks) > 2)) {
      // The same bound holds for the maxima of the lanes, and here it is probably tighter.
      WarpList lanes(count);
      lanes.offer(Order<float>::sort_key(row.transform(tile.stored_max()), warp_lane()));
      marks &= tile.marks(row.transform.stored_threshold(Order<float>::value(lanes.at(count - 1))));
    }
#pragma unroll 1
    for (; __any_sync(kAllLanes, marks); marks &= marks - 1) {
      const int32_t token = start + Tile::place_of_first(marks);
      first.offer(marks && row.has(token) ? Order<float>::sort_key(row.at(token), token) : 0);
    }
  }

  // A key's position is the number of greater keys in all the warps' lists.
  __shared__ SortKey keys[kThreads];
  keys[threadIdx.x] = first.own();
  __syncthreads();
  int32_t position = 0;
#pragma unroll 1
  for (int32_t at = 0; at < count; ++at) {
#pragma unroll
    for (uint32_t list = 0; list < kThreads; list += kWarp)
      position += keys[list + at] > first.own();
  }
  if (position < count) emit(position, first.own());
}

}  // namespace jax_sample::cuda
