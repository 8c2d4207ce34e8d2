// core/shelf.h in shared memory, with a copy for each warp so that a write needs no block barrier.
//
// In registers each value would take a word from every lane, and some would be spilled to local
// memory, which the next pass pushes out of L1.
#pragma once

#include "core/shelf.h"
#include "cuda/fused/shared_memory.h"
#include "cuda/team.cuh"

namespace jax_sample::cuda {

template <class Value>
class WarpShelf {
 public:
  JAX_SAMPLE_INLINE const Shelved<Value>* operator->() const { return own(); }

  template <class Change>
  JAX_SAMPLE_INLINE void write(Change change) {
    __syncwarp();
    if (warp_lane() == 0) change(*own());
    __syncwarp();
  }

 private:
  using Layout = SharedLayout<RankOf<Value>>;
  static_assert(sizeof(Shelved<Value>) <= (Layout::kBytesPerThread - Layout::kShelves) * kWarp);

  static JAX_SAMPLE_INLINE Shelved<Value>* own() {
    return shared_array<Shelved<Value>>(Layout::kShelves) + thread_number() / kWarp;
  }
};

}  // namespace jax_sample::cuda
