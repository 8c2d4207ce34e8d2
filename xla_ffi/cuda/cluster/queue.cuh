// A warp's queue of tokens. Lanes add however many they found, and take them back one each, so that
// the costly work on them runs on full warps.
#pragma once

#include "cuda/cluster/shared_memory.h"
#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

class WarpQueue {
 public:
  static constexpr uint32_t kMostAtOnce = (kQueuedPerThread - 1) * kWarp;

  JAX_SAMPLE_INLINE explicit WarpQueue(uint32_t* block_storage)
      // The shuffle keeps the compiler from working this out again in every round.
      : tokens_(block_storage + __shfl_sync(kAllLanes, thread_number() * kQueuedPerThread, 0)) {}

  JAX_SAMPLE_INLINE uint32_t size() const { return size_; }

  // Adds token_of(i) for each set bit i of each lane's `marks`.
  template <class TokenOf>
  JAX_SAMPLE_INLINE void add(uint32_t marks, TokenOf token_of) {
    const uint32_t through_mine = size_ + warp_inclusive_sum(uint32_t(__popc(marks)));
    size_ = warp_reduce<Max>(through_mine);
    uint32_t* end = tokens_ + through_mine;
    for (uint32_t mark; marks; marks ^= 1u << mark) {
      mark = 31 - __clz(marks);
      *--end = token_of(mark);
    }
  }

  // Calls visit(token, is_queued) on whole warps, at least once and until fewer tokens are left.
  template <class Visit>
  JAX_SAMPLE_INLINE void drain(Visit visit) {
    __syncwarp();
#pragma unroll 1
    do {
      const bool queued = warp_lane() < size_;
      size_ -= min(size_, kWarp);
      visit(tokens_[size_ + warp_lane()], queued);
      __syncwarp();
    } while (size_ >= kWarp);
  }

 private:
  uint32_t* const tokens_;
  uint32_t size_ = 0;
};

}  // namespace jax_sample::cuda
