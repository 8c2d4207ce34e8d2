// A histogram with one bin for each thread of a block, filled by a whole cluster.
#pragma once

#include "core/weights.h"
#include "cuda/fused/cluster.cuh"
#include "cuda/fused/shared_memory.h"

namespace jax_sample::cuda {

// Blocks read each other's bins with no barrier after. So the cluster must exchange before the next
// histogram and before it exits, as it does in the gather, tally or draw that every use leads to.
template <class Rank>
class Histogram {
 public:
  static JAX_SAMPLE_INLINE uint32_t bins() { return blockDim.x; }
  static JAX_SAMPLE_INLINE int bin_bits() { return 31 - __clz(bins()); }

  JAX_SAMPLE_INLINE Histogram() {
    lower()[threadIdx.x] = upper()[threadIdx.x] = 0;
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
  JAX_SAMPLE_INLINE T total() const {
    const auto read = [](const uint32_t* bin) -> T {
      return sizeof(T) == 8 ? bin[0] + (Weight(bin[bins()]) << 32) : bin[0];
    };
    if (!Cluster::is_shared()) return __syncthreads(), read(lower() + threadIdx.x);
    Cluster::publish();
    T total = 0;
#pragma unroll 8
    for (uint32_t block = 0; block < Cluster::blocks(); ++block) {
      total += read(Cluster::in_block(block, lower() + threadIdx.x));
    }
    return total;
  }

 private:
  static JAX_SAMPLE_INLINE uint32_t* lower() {
    return shared_array<uint32_t>(SharedLayout<Rank>::kBins);
  }
  static JAX_SAMPLE_INLINE uint32_t* upper() { return lower() + bins(); }
};

}  // namespace jax_sample::cuda
