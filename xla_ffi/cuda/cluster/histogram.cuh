// A histogram with one bin for each thread of a block, filled by a whole cluster.
#pragma once

#include "core/weights.h"
#include "cuda/cluster/cluster.cuh"
#include "cuda/cluster/shared_memory.h"

namespace jax_sample::cuda {

// `kOffset` is its place in SharedLayout.
template <class SortKey, uint32_t kOffset = SharedLayout<SortKey>::kBins>
class Histogram {
 public:
  static JAX_SAMPLE_INLINE uint32_t bins() { return blockDim.x; }
  static JAX_SAMPLE_INLINE int bin_bits() { return 31 - __clz(bins()); }

  JAX_SAMPLE_INLINE Histogram() {
    lower()[thread_number()] = upper()[thread_number()] = 0;
    __syncthreads();
  }

  // Hardware adds up a warp's increments of one bin, so ties cost nothing extra. A count
  // for bin number bins() is ignored, which spares the caller a branch.
  JAX_SAMPLE_INLINE void count(uint32_t bin) { atomicAdd(lower() + bin, 1); }

  // Shared memory has no 64-bit atomic addition, other than by a loop.
  JAX_SAMPLE_INLINE void add(uint32_t bin, Weight weight) {
    const Weight carried = atomicAdd(lower() + bin, uint32_t(weight)) + weight;
    if (carried >> 32) atomicAdd(upper() + bin, uint32_t(carried >> 32));
  }

  // This thread's bin, over the cluster. T is uint32_t after `count`, and Weight after `add`.
  template <class T>
  JAX_SAMPLE_INLINE T total(Cluster& cluster) const {
    __syncthreads();
    const T own = sizeof(T) == 8
                      ? lower()[thread_number()] + (Weight(upper()[thread_number()]) << 32)
                      : lower()[thread_number()];
    if (!Cluster::is_shared()) return own;
    if (sizeof(T) == 8) __syncthreads();  // a sum will land on the bins of two other threads
    return cluster.sum_across_blocks(own, shared_array<T>(SharedLayout<SortKey>::kBinParts),
                                     reinterpret_cast<T*>(lower()));
  }

 private:
  static JAX_SAMPLE_INLINE uint32_t* lower() { return shared_array<uint32_t>(kOffset); }
  static JAX_SAMPLE_INLINE uint32_t* upper() { return lower() + bins(); }
};

}  // namespace jax_sample::cuda
