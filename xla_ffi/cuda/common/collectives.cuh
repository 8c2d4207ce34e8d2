// Reductions and scans over a warp and over a block. cluster/cluster.cuh extends them to a cluster.
#pragma once

#include "core/weights.h"

namespace jax_sample::cuda {

constexpr uint32_t kWarp = 32, kAllLanes = ~0u;
constexpr uint32_t kLeastBlockThreads = 128, kMaxBlockThreads = 1024;

// A number of tokens that a thread works on together.
template <int kTokens>
using Run = std::integral_constant<int, kTokens>;

// The same value, hidden from the optimiser. The compiler would otherwise compute everything that
// follows from it ahead of time, for passes that may never run, and spill registers to keep that.
template <class T>
JAX_SAMPLE_INLINE T opaque(T value) {
  if constexpr (std::is_pointer_v<T>) {
    asm volatile("" : "+l"(value));
    __builtin_assume(__isGlobal(value));
    return value;
  } else if constexpr (std::is_integral_v<T>) {
    // The loop below would do, but a kernel has hundreds of these, and nvcc goes over the whole
    // kernel again for each loop that it unrolls. That trebles the time to compile.
    asm volatile("" : "+r"(value));
    return value;
  } else {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
    memcpy(&value, words, sizeof(T));
    return value;
  }
}

JAX_SAMPLE_INLINE uint32_t thread_number() { return opaque(threadIdx.x); }
JAX_SAMPLE_INLINE uint32_t warp_lane() { return thread_number() % kWarp; }

// Combines all lanes' values by shuffles, in an order that is always the same.
template <class T, class Combine>
JAX_SAMPLE_INLINE T warp_butterfly(T value, Combine combine) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

JAX_SAMPLE_INLINE uint32_t warp_or(uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kAllLanes, bits);
#else
  return warp_butterfly(bits, [](uint32_t a, uint32_t b) { return a | b; });
#endif
}

// Every lane gets the result. From Ampere on, hardware reduces 32-bit words, so wider values go
// piece by piece. Never make a call the whole body of a condition: ptxas 13.0 can then give the
// instruction a stale predicate.
template <class Op, class T>
JAX_SAMPLE_INLINE T warp_reduce(T value) {
  if constexpr (std::is_same_v<T, uint32_t> || std::is_same_v<T, int32_t>) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Op, Sum>) return __reduce_add_sync(kAllLanes, value);
    if constexpr (std::is_same_v<Op, Max>) return __reduce_max_sync(kAllLanes, value);
    if constexpr (std::is_same_v<Op, Min>) return __reduce_min_sync(kAllLanes, value);
#else
    return warp_butterfly(value, [](T a, T b) { return Op::apply(a, b); });
#endif
  } else if constexpr (std::is_same_v<T, NestedSums>) {
    return {warp_reduce<Sum>(value.outer),
            {warp_reduce<Sum>(value.inner.weight), warp_reduce<Sum>(uint32_t(value.inner.count))}};
  } else if constexpr (std::is_same_v<T, SoftmaxSums>) {
    return {warp_reduce<Sum>(value.total), warp_reduce<Sum>(value.surprisal),
            warp_reduce<Sum>(uint32_t(value.count))};
  } else if constexpr (std::is_same_v<Op, Sum>) {
    constexpr int kPieceBits = 27;  // leaves room for the sum of 32
    T sum = 0;
#pragma unroll
    for (int shift = 0; shift < 64; shift += kPieceBits) {
      sum += T(warp_reduce<Sum>(uint32_t(value >> shift) & ((1u << kPieceBits) - 1))) << shift;
    }
    return sum;
  } else {
    using Half = std::conditional_t<sizeof(T) == 8, uint32_t, uint64_t>;
    constexpr int kHalfBits = 8 * sizeof(Half);
    const Half upper = warp_reduce<Op>(Half(value >> kHalfBits));
    const Half lower =
        Half(value >> kHalfBits) == upper ? Half(value) : Op::template identity<Half>();
    return T(upper) << kHalfBits | warp_reduce<Op>(lower);
  }
}

// Maps a float's bits to an integer that orders as the float does, with a positive NaN on top. It
// is its own inverse. Unlike Order::bits it keeps -0 below +0, which makes it cheaper.
JAX_SAMPLE_INLINE int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

// This is NaN if any lane has the positive NaN that max_or_nan gives.
JAX_SAMPLE_INLINE float warp_max(float value) {
  return __int_as_float(ordered(warp_reduce<Max>(ordered(__float_as_int(value)))));
}

// CUB has this too, but its header takes as long to compile as one of our kernels, in every file.
template <class T>
JAX_SAMPLE_INLINE T warp_inclusive_sum(T value) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    if constexpr (std::is_same_v<T, uint32_t>) {
      // The shuffle itself tells whether there is such a lane, which saves a comparison.
      asm volatile(
          "{ .reg .b32 lower; .reg .pred exists;"
          "  shfl.sync.up.b32 lower|exists, %0, %1, 0, -1;"
          "  @exists add.u32 %0, %0, lower; }"
          : "+r"(value)
          : "r"(distance));
    } else {
      const T lower = __shfl_up_sync(kAllLanes, value, distance);
      if (warp_lane() >= distance) value += lower;
    }
  }
  return value;
}

template <class T>
struct RunningSum {
  T through_mine, total;
};

// Shared memory for one value from each warp or block. Two banks take turns, so that a thread may
// write the next value while others still read the last, and an exchange needs only one barrier.
struct ReduceStorage {
  alignas(16) NestedSums banks[2][kWarp];  // the widest value

  template <class T>
  JAX_SAMPLE_INLINE T* bank(int turn) {
    static_assert(sizeof(T) <= sizeof(NestedSums));
    return reinterpret_cast<T*>(banks[turn & 1]);
  }
};

// The block's size is a launch-time choice, which rules out CUB's block primitives.
class Block {
 public:
  JAX_SAMPLE_INLINE explicit Block(ReduceStorage& storage, uint32_t threads = blockDim.x)
      : storage_(storage), threads_(threads) {}

  JAX_SAMPLE_INLINE uint32_t lane() const { return thread_number(); }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return threads_; }
  JAX_SAMPLE_INLINE uint32_t count(bool flag) const { return __syncthreads_count(flag); }

  // This lets a block start afresh, or go on in another function.
  JAX_SAMPLE_INLINE uint32_t& turns() { return turns_; }
  JAX_SAMPLE_INLINE uint32_t cluster_turn() const { return turns_ >> 1; }
  JAX_SAMPLE_INLINE void end_cluster_turn() { turns_ += 2; }

  // Ends the warps that the first `threads` do not need. Barriers then go on without them.
  JAX_SAMPLE_INLINE void shrink_to(uint32_t threads) {
    threads_ = (threads + kWarp - 1) / kWarp * kWarp;
    if (thread_number() >= threads_) asm volatile("exit;");
  }

  template <class Op, class T>
  JAX_SAMPLE_INLINE T reduce(T value) {
    return warp_reduce<Op>(exchange(warp_reduce<Op>(value), Op::template identity<T>()));
  }

  // The same, for a kernel that then ends. The other warps skip the last step, and get nothing.
  template <class Op, class T>
  JAX_SAMPLE_INLINE T reduce_in_first_warp(T value) {
    value = exchange(warp_reduce<Op>(value), Op::template identity<T>());
    return threadIdx.x < kWarp ? warp_reduce<Op>(value) : T{};
  }

  // Gives all threads the value of the one thread that `sends`.
  template <class T>
  JAX_SAMPLE_INLINE T broadcast(bool sends, T value) {
    T* place = storage_.bank<T>(turns_ ^= 1);
    if (sends) *place = value;
    __syncthreads();
    return *place;
  }

  // As warp_max, for the whole block.
  JAX_SAMPLE_INLINE float max(float value) {
    return warp_max(exchange(warp_max(value), -kInfinity));
  }

  template <class T>
  JAX_SAMPLE_INLINE RunningSum<T> running_sum(T value) {
    const T in_warp = warp_inclusive_sum(value);
    const T warps = exchange(in_warp, T{});
    const uint32_t warp = thread_number() / kWarp;
    if constexpr (std::is_integral_v<T>) {
      return {in_warp + warp_reduce<Sum>(warp_lane() < warp ? warps : 0), warp_reduce<Sum>(warps)};
    } else {
      const T running = warp_inclusive_sum(warps),
              before = __shfl_sync(kAllLanes, running, warp - 1);
      return {warp ? before + in_warp : in_warp, __shfl_sync(kAllLanes, running, kWarp - 1)};
    }
  }

 private:
  // Lane i gets the value of warp i's last lane.
  template <class T>
  JAX_SAMPLE_INLINE T exchange(T value, T absent) {
    T* values = storage_.bank<T>(turns_ ^= 1);
    if (warp_lane() == kWarp - 1) values[thread_number() / kWarp] = value;
    __syncthreads();
    return warp_lane() < threads_ / kWarp ? values[warp_lane()] : absent;
  }

  ReduceStorage& storage_;
  uint32_t threads_;
  // Bit 0 says which bank is the block's next. The higher bits count the cluster's exchanges. They
  // belong in Cluster, but a second counter there was spilled to local memory.
  uint32_t turns_ = 0;
};

}  // namespace jax_sample::cuda
