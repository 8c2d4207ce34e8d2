// Threads that work on one row: a warp, a block or a cluster of blocks, and their one reduction.
#pragma once

#include <cooperative_groups.h>

#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

#include "core/portable.h"

#if __CUDA_ARCH__ >= 900
#define JAX_SAMPLE_CLUSTERS 1
#else
#define JAX_SAMPLE_CLUSTERS 0
#endif

namespace jax_sample::cuda {

constexpr uint32_t kWarp = 32, kAllLanes = ~0u;
constexpr uint32_t kMaxBlockThreads = 1024, kMaxClusterBlocks = 16;

JAX_SAMPLE_INLINE uint32_t warp_lane() { return threadIdx.x % kWarp; }

// Every lane gets the result. Hardware reduces 32-bit words, so wider extremes go word by word.
template <class Op, class T>
JAX_SAMPLE_INLINE T warp_reduce(T value) {
  if constexpr (std::is_same_v<T, uint32_t>) {
    if constexpr (std::is_same_v<Op, Sum>) return __reduce_add_sync(kAllLanes, value);
    if constexpr (std::is_same_v<Op, Max>) return __reduce_max_sync(kAllLanes, value);
    if constexpr (std::is_same_v<Op, Min>) return __reduce_min_sync(kAllLanes, value);
  } else if constexpr (std::is_same_v<Op, Sum>) {
    typename cub::WarpReduce<T>::TempStorage unused;
    const T sum = cub::WarpReduce<T>(unused).Reduce(value, [](T a, T b) { return a + b; });
    return cub::ShuffleIndex<kWarp>(sum, 0, kAllLanes);
  } else {
    using Half = std::conditional_t<sizeof(T) == 8, uint32_t, uint64_t>;
    constexpr int kHalfBits = 8 * sizeof(Half);
    const Half upper = warp_reduce<Op>(Half(value >> kHalfBits));
    const Half lower =
        Half(value >> kHalfBits) == upper ? Half(value) : Op::template identity<Half>();
    return T(upper) << kHalfBits | warp_reduce<Op>(lower);
  }
}

template <class T>
JAX_SAMPLE_INLINE T warp_inclusive_sum(T value) {
  typename cub::WarpScan<T>::TempStorage unused;
  cub::WarpScan<T>(unused).InclusiveSum(value, value);
  return value;
}

template <class T>
struct RunningSum {
  T through_mine, total;
};

// One value from each warp or block. Two banks take turns, so that an exchange needs one barrier.
struct Mailbox {
  uint4 banks[2][kWarp];

  template <class T>
  JAX_SAMPLE_INLINE T* next(int& turn) {
    static_assert(sizeof(T) <= sizeof(uint4));
    return reinterpret_cast<T*>(banks[turn ^= 1]);
  }
};

// The block's size is a launch-time choice, which rules out CUB's block primitives.
class Block {
 public:
  JAX_SAMPLE_INLINE explicit Block(Mailbox& mailbox) : mailbox_(mailbox) {}

  JAX_SAMPLE_INLINE uint32_t lane() const { return threadIdx.x; }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return blockDim.x; }
  JAX_SAMPLE_INLINE uint32_t count(bool flag) const { return __syncthreads_count(flag); }

  template <class Op, class T>
  JAX_SAMPLE_INLINE T reduce(T value) {
    return warp_reduce<Op>(exchange(warp_reduce<Op>(value), Op::template identity<T>()));
  }

  template <class T>
  JAX_SAMPLE_INLINE RunningSum<T> running_sum(T value) {
    const T in_warp = warp_inclusive_sum(value);
    const T warps = warp_inclusive_sum(exchange(in_warp, T{}));
    const uint32_t warp = threadIdx.x / kWarp;
    const T before = __shfl_sync(kAllLanes, warps, warp - 1);
    return {warp ? before + in_warp : in_warp, __shfl_sync(kAllLanes, warps, kWarp - 1)};
  }

 private:
  // Lane i gets the value of warp i's last lane.
  template <class T>
  JAX_SAMPLE_INLINE T exchange(T value, T absent) {
    T* values = mailbox_.next<T>(turn_);
    if (warp_lane() == kWarp - 1) values[threadIdx.x / kWarp] = value;
    __syncthreads();
    return warp_lane() < blockDim.x / kWarp ? values[warp_lane()] : absent;
  }

  Mailbox& mailbox_;
  int turn_ = 0;
};

// The blocks of one row. On a card without clusters that is one block, and this adds nothing to it.
class Cluster {
 public:
  JAX_SAMPLE_INLINE Cluster(Block& block, Mailbox& mailbox) : block_(block), mailbox_(mailbox) {
#if JAX_SAMPLE_CLUSTERS
    if (blocks() > 1) __cluster_barrier_arrive_relaxed();
#endif
  }

  // Must come before the first exchange: a block's shared memory exists only once it has started.
  JAX_SAMPLE_INLINE void await_start() const {
#if JAX_SAMPLE_CLUSTERS
    if (blocks() > 1) __cluster_barrier_wait();
#endif
  }

#if JAX_SAMPLE_CLUSTERS
  static JAX_SAMPLE_INLINE uint32_t number() { return __clusterIdx().x; }
  static JAX_SAMPLE_INLINE uint32_t blocks() { return __clusterSizeInBlocks(); }
  static JAX_SAMPLE_INLINE uint32_t block_rank() { return __clusterRelativeBlockRank(); }

  template <class T>
  static JAX_SAMPLE_INLINE T* in_block(uint32_t rank, T* shared) {
    return blocks() > 1 ? cooperative_groups::this_cluster().map_shared_rank(shared, rank) : shared;
  }

  static JAX_SAMPLE_INLINE void sync() {
    blocks() > 1 ? cooperative_groups::this_cluster().sync() : __syncthreads();
  }
#else
  static JAX_SAMPLE_INLINE uint32_t number() { return blockIdx.x; }
  static JAX_SAMPLE_INLINE uint32_t blocks() { return 1; }
  static JAX_SAMPLE_INLINE uint32_t block_rank() { return 0; }

  template <class T>
  static JAX_SAMPLE_INLINE T* in_block(uint32_t, T* shared) {
    return shared;
  }

  static JAX_SAMPLE_INLINE void sync() { __syncthreads(); }
#endif

  // Warps are dealt to the blocks in turn, so that the dense start of a row is shared among them.
  static JAX_SAMPLE_INLINE uint32_t lane() {
    return (threadIdx.x / kWarp * blocks() + block_rank()) * kWarp + warp_lane();
  }
  static JAX_SAMPLE_INLINE uint32_t lanes() { return blocks() * blockDim.x; }

  template <class Op, class T>
  JAX_SAMPLE_INLINE T reduce(T value) {
    value = block_.reduce<Op>(value);
    return blocks() > 1 ? warp_reduce<Op>(exchange(value, Op::template identity<T>())) : value;
  }

  // Lane i of every warp gets block i's value. Values are pushed, so a block may exit right after.
  template <class T>
  JAX_SAMPLE_INLINE T exchange(T value, T absent) {
    T* values = mailbox_.next<T>(turn_);
    if (threadIdx.x < blocks()) in_block(threadIdx.x, values)[block_rank()] = value;
    sync();
    return warp_lane() < blocks() ? values[warp_lane()] : absent;
  }

 private:
  Block& block_;
  Mailbox& mailbox_;
  int turn_ = 0;
};

}  // namespace jax_sample::cuda
