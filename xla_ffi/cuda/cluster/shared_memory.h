// The cluster kernel's dynamic shared memory, which grows with the block.
#pragma once

#include <cstdint>

namespace jax_sample::cuda {

// A thread keeps this many maxima of its share of a row.
constexpr int kSectionsPerThread = 16;

// A warp's queue takes half of the densest load, on top of less than one token a lane.
constexpr int kQueuedPerThread = 17;

// Each array's offset, in bytes a thread.
template <class SortKey>
struct SharedLayout {
  static constexpr uint32_t kList = 0;
  static constexpr uint32_t kUnsorted = kList + sizeof(SortKey);
  static constexpr uint32_t kBins = kUnsorted + sizeof(SortKey);
  static constexpr uint32_t kBinParts = kBins + sizeof(uint64_t);
  static constexpr uint32_t kSectionMaxima = kBinParts + sizeof(uint64_t);
  static constexpr uint32_t kQueues = kSectionMaxima + kSectionsPerThread * sizeof(uint16_t);
  static constexpr uint32_t kRowStates = kQueues + kQueuedPerThread * sizeof(uint32_t);
  static constexpr uint32_t kBytesPerThread = kRowStates + sizeof(SortKey);
};

#ifdef __CUDACC__
template <class T>
__device__ __forceinline__ T* shared_array(uint32_t offset_per_thread) {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + offset_per_thread * blockDim.x);
}
#endif

}  // namespace jax_sample::cuda
