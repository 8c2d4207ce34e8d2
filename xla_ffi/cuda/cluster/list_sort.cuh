// Sorting the short list, which has at most one key a thread. The block's size is a launch-time
// choice, which rules out CUB's block sorts.
#pragma once

#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

// Puts each key in its place by counting the keys above it, with 2^lane_bits lanes to a key.
template <class Key>
JAX_SAMPLE_INLINE void sort_by_counting(const Key* unsorted, uint32_t count, int lane_bits,
                                        Key* sorted) {
  // Loads from shared memory limit this loop, so each takes two keys.
  struct alignas(16) Pair {
    Key first, second;
  };
  const uint32_t lanes = 1 << lane_bits, item = thread_number() >> lane_bits;
  const Key key = item < count ? unsorted[item] : 0;
  uint32_t ahead = 0;
  if (item < count) {
#pragma unroll 4
    for (uint32_t at = thread_number() & (lanes - 1); at < count / 2; at += lanes) {
      const Pair others = reinterpret_cast<const Pair*>(unsorted)[at];
      ahead += (others.first > key) + (others.second > key);
    }
  }
  for (uint32_t step = 1; step < lanes; step *= 2) ahead += __shfl_xor_sync(kAllLanes, ahead, step);
  if (item >= count || (thread_number() & (lanes - 1)) != 0) return;
  sorted[ahead + (count % 2 && unsorted[count - 1] > key)] = key;
}

// A bitonic network, as wide as the least power of two that holds the keys. They cross between
// warps through `sorted`.
JAX_SAMPLE_INLINE void sort_by_network(const uint64_t* unsorted, uint32_t count, uint64_t* sorted) {
  const uint32_t thread = thread_number();
  uint64_t key = thread < count ? unsorted[thread] : 0;
#pragma unroll 1
  for (uint32_t run = 2; run < 2 * count; run *= 2) {
#pragma unroll 1
    for (uint32_t distance = run / 2; distance; distance /= 2) {
      uint64_t other;
      if (distance < kWarp) {
        other = __shfl_xor_sync(kAllLanes, key, distance);
      } else {
        sorted[thread] = key;
        __syncthreads();
        other = sorted[thread ^ distance];
        __syncthreads();
      }
      const bool takes_greater = !(thread & distance) == !(thread & run);
      if ((other > key) == takes_greater) key = other;
    }
  }
  sorted[thread] = key;
}

// Sorts `count` distinct keys, the greatest first. A block barrier must follow.
template <class Key>
JAX_SAMPLE_INLINE void sort_list(const Key* unsorted, uint32_t count, Key* sorted) {
  // Counting is quadratic. Beyond this many comparisons a thread, the network takes less time.
  constexpr uint32_t kMostComparisons = 128;
  const int lane_bits = min(31 - __clz(blockDim.x) - (32 - __clz(count - 1)), 5);
  if constexpr (sizeof(Key) == sizeof(uint64_t)) {
    if (count >> lane_bits > kMostComparisons) return sort_by_network(unsorted, count, sorted);
  }
  sort_by_counting(unsorted, count, lane_bits, sorted);
}

}  // namespace jax_sample::cuda
