// RowState in shared memory, with a copy for each warp so that a write needs no block
// barrier.
//
// In registers each value would take a word from every lane, and some would be spilled to local
// memory, which the next pass pushes out of L1.
#pragma once

#include "core/row_state.h"
#include "cuda/cluster/shared_memory.h"
#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

template <class Value>
class WarpRowState {
 public:
  JAX_SAMPLE_INLINE const RowState<Value>* operator->() const { return own(); }

  template <class Change>
  JAX_SAMPLE_INLINE void write(Change change) {
    __syncwarp();
    if (warp_lane() == 0) change(*own());
    __syncwarp();
  }

 private:
  using Layout = SharedLayout<SortKeyOf<Value>>;
  static_assert(sizeof(RowState<Value>) <= (Layout::kBytesPerThread - Layout::kRowStates) * kWarp);

  static JAX_SAMPLE_INLINE RowState<Value>* own() {
    return shared_array<RowState<Value>>(Layout::kRowStates) + thread_number() / kWarp;
  }
};

}  // namespace jax_sample::cuda
