// The blocks of one row. On a card without clusters that is one block, and this adds nothing to it.
// Blocks exchange values by asynchronous stores into each other's shared memory, where a barrier
// counts the bytes that have arrived. A cluster-wide barrier would also flush writes and empty L1,
// at several times the cost.
#pragma once

#include <cuda/ptx>

#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

struct ClusterStorage {
  ReduceStorage storage;
  uint64_t barriers[2];
};

#if __CUDA_ARCH__ >= 900

class ClusterLink {
 public:
  static JAX_SAMPLE_INLINE uint32_t number() { return blockIdx.x; }
  static JAX_SAMPLE_INLINE uint32_t blocks() { return gridDim.y; }
  static JAX_SAMPLE_INLINE uint32_t block_rank() { return blockIdx.y; }

  template <class T>
  static JAX_SAMPLE_INLINE T* in_block(uint32_t rank, T* shared) {
    return static_cast<T*>(__cluster_map_shared_rank(shared, rank));
  }

  static JAX_SAMPLE_INLINE void start(ClusterStorage& shared) {
    namespace ptx = ::cuda::ptx;
    if (blocks() == 1) return;
    if (thread_number() < 2) ptx::mbarrier_init(shared.barriers + thread_number(), 1);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    __cluster_barrier_arrive_relaxed();
  }

  // Must come between the last exchange and another start, after the block has synchronised.
  static JAX_SAMPLE_INLINE void stop(ClusterStorage& shared) {
    if (blocks() == 1 || thread_number() >= 2) return;
    const uint32_t address = __cvta_generic_to_shared(shared.barriers + thread_number());
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  static JAX_SAMPLE_INLINE void await_start() { __cluster_barrier_wait(); }

  template <class T>
  static JAX_SAMPLE_INLINE void send(uint32_t rank, T* place, T value, uint64_t* barrier) {
    using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    struct Words {
      Word of[sizeof(T) / sizeof(Word)];
    };
    const Words words = bit_cast<Words>(value);
#pragma unroll
    for (int at = 0; at < sizeof(T) / sizeof(Word); ++at) {
      ::cuda::ptx::st_async(in_block(rank, reinterpret_cast<Word*>(place) + at), words.of[at],
                            in_block(rank, barrier));
    }
  }

  static JAX_SAMPLE_INLINE void receive(uint32_t bytes, uint64_t* barrier, uint32_t phase) {
    namespace ptx = ::cuda::ptx;
    if (thread_number() == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                     bytes);
    }
    // The values come from other blocks, so the wait must acquire at the cluster's scope. A plain
    // acquire would also empty L1, where the row is. This relaxed wait and its fence order only
    // shared memory, which is all that the blocks exchange.
    const uint32_t address = __cvta_generic_to_shared(barrier);
    for (uint32_t arrived = 0; !arrived;) {
      asm volatile(
          "{ .reg .pred done;"
          "  mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%1], %2;"
          "  selp.u32 %0, 1, 0, done; }"
          : "=r"(arrived)
          : "r"(address), "r"(phase)
          : "memory");
    }
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    __syncwarp();
  }
};

#else

// With one block a row, none of the exchanges is ever reached.
struct ClusterLink {
  static JAX_SAMPLE_INLINE uint32_t number() { return blockIdx.x; }
  static JAX_SAMPLE_INLINE uint32_t blocks() { return 1; }
  static JAX_SAMPLE_INLINE uint32_t block_rank() { return 0; }

  static JAX_SAMPLE_INLINE void start(ClusterStorage&) {}
  static JAX_SAMPLE_INLINE void stop(ClusterStorage&) {}
  static JAX_SAMPLE_INLINE void await_start() {}
  template <class T>
  static JAX_SAMPLE_INLINE void send(uint32_t, T*, T, uint64_t*) {}
  static JAX_SAMPLE_INLINE void receive(uint32_t, uint64_t*, uint32_t) {}
};

#endif

class Cluster : public ClusterLink {
 public:
  JAX_SAMPLE_INLINE Cluster(Block& block, ClusterStorage& shared)
      : block_(block), shared_(shared) {}

  static JAX_SAMPLE_INLINE bool is_shared() { return blocks() > 1; }

  static JAX_SAMPLE_INLINE uint32_t warp() {
    return thread_number() / kWarp * blocks() + block_rank();
  }

  // Eight lanes load one cache line. Lines are dealt to all the cluster's warps in turn, so that
  // they share the start of a row, where the likely tokens crowd.
  static JAX_SAMPLE_INLINE uint32_t lane() {
    return warp_lane() / 8 * (lanes() / 4) + warp() * 8 + thread_number() % 8;
  }
  static JAX_SAMPLE_INLINE uint32_t lanes() { return blocks() * blockDim.x; }

  // Must come between `start` and the first exchange: a block's shared memory exists only once it
  // has started.
  JAX_SAMPLE_INLINE void join() const {
    if (is_shared()) await_start();
  }

  template <class Op, class T>
  JAX_SAMPLE_INLINE T reduce(T value) {
    value = block_.reduce<Op>(value);
    return is_shared() ? warp_reduce<Op>(exchange(value, Op::template identity<T>())) : value;
  }

  // The sum of the blocks' values up to this one's, and in all. A block's threads have one value.
  JAX_SAMPLE_INLINE RunningSum<uint32_t> running_sum_of_blocks(uint32_t value) {
    const uint32_t values = exchange(value, 0u);
    return {warp_reduce<Sum>(warp_lane() <= block_rank() ? values : 0), warp_reduce<Sum>(values)};
  }

  // Joins the first `count` of every block's `items` in every block's `joined`, if they fit there.
  // Returns their number. The block must have passed a barrier since `items` was written.
  template <class T>
  JAX_SAMPLE_INLINE uint32_t concatenate(const T* items, uint32_t count, T* joined,
                                         uint32_t capacity) {
    const uint32_t counts = exchange(count, 0u), total = warp_reduce<Sum>(counts);
    if (total > capacity) return total;
    T* place = joined + warp_reduce<Sum>(warp_lane() < block_rank() ? counts : 0);
    __syncthreads();
    const uint32_t rank = thread_number() & (blocks() - 1), block_bits = 31 - __clz(blocks());
    for (uint32_t at = thread_number() >> block_bits; at < count; at += blockDim.x >> block_bits) {
      send(rank, place + at, items[at], barrier());
    }
    // Even a block with no items reports, or another could run two turns ahead of it.
    all_gather(0u, total * sizeof(T));
    __syncthreads();  // `items` is free again
    return total;
  }

  // The sum of `value` over the threads of this number in all blocks. Each block adds up one slice
  // of the threads for all the others. `sums` may be where the values were read from.
  template <class T>
  JAX_SAMPLE_INLINE T sum_across_blocks(T value, T* parts, T* sums) {
    const uint32_t slice_bits = __clz(blocks()) - __clz(blockDim.x);
    const uint32_t other = thread_number() >> slice_bits,
                   in_slice = thread_number() - (other << slice_bits);
    const uint32_t place = (block_rank() << slice_bits) + in_slice;
    send(other, parts + place, value, barrier());
    await(blockDim.x * sizeof(T));
    T sum = 0;
#pragma unroll 4
    for (uint32_t block = 0; block < blocks(); ++block)
      sum += parts[(block << slice_bits) + in_slice];
    __syncthreads();
    send(other, sums + place, sum, barrier());
    await(blockDim.x * sizeof(T));
    return sums[thread_number()];
  }

 private:
  JAX_SAMPLE_INLINE void await(uint32_t bytes) {
    receive(bytes, barrier(), block_.cluster_turn() >> 1 & 1);
    block_.end_cluster_turn();
  }

  JAX_SAMPLE_INLINE uint64_t* barrier() const {
    return shared_.barriers + (block_.cluster_turn() & 1);
  }

  // Sends `value` to every block, and waits for all of theirs and for `more_bytes` sent besides.
  template <class T>
  JAX_SAMPLE_INLINE const T* all_gather(T value, uint32_t more_bytes) {
    T* values = shared_.storage.bank<T>(block_.cluster_turn());
    if (thread_number() < blocks()) send(thread_number(), values + block_rank(), value, barrier());
    await(blocks() * sizeof(T) + more_bytes);
    return values;
  }

  // Lane i of every warp gets block i's value. A block barrier must lie between two exchanges.
  template <class T>
  JAX_SAMPLE_INLINE T exchange(T value, T absent) {
    const T* values = all_gather(value, 0);
    return warp_lane() < blocks() ? values[warp_lane()] : absent;
  }

  Block& block_;
  ClusterStorage& shared_;
};

}  // namespace jax_sample::cuda
