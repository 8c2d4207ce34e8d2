// The consecutive lanes of a warp that share a row. The warp's other rows may be on other branches,
// so no exchange can wait for them.
#pragma once

#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

class Lanes {
 public:
  JAX_SAMPLE_INLINE explicit Lanes(int32_t log2_count) : count_(1u << log2_count) {}

  JAX_SAMPLE_INLINE uint32_t lane() const { return threadIdx.x & (count_ - 1); }
  JAX_SAMPLE_INLINE uint32_t count() const { return count_; }

  // Makes what each lane has written to shared memory visible to the others.
  JAX_SAMPLE_INLINE void synchronize() const {
    with_mask([](uint32_t mask) { __syncwarp(mask); });
  }

  // Combines neighbours first, as warp_butterfly does. Every lane gets the result.
  template <class T, class Combine>
  JAX_SAMPLE_INLINE T butterfly(T value, Combine combine) const {
    for_each_distance([&](uint32_t mask, uint32_t distance) {
      value = combine(value, exchange(mask, value, distance));
    });
    return value;
  }

  template <class Op, class T>
  JAX_SAMPLE_INLINE T reduce(T value) const {
    return butterfly(value, [](T a, T b) { return Op::apply(a, b); });
  }

  template <class T>
  JAX_SAMPLE_INLINE RunningSum<T> running_sum(T value) const {
    RunningSum<T> sum = {value, value};
    for_each_distance([&](uint32_t mask, uint32_t distance) {
      const T other = exchange(mask, sum.total, distance);
      if (threadIdx.x & distance) sum.through_mine += other;
      sum.total += other;
    });
    return sum;
  }

 private:
  template <class Step>
  JAX_SAMPLE_INLINE void for_each_distance(Step step) const {
    with_mask([&](uint32_t mask) {
      uint32_t distance = 1;
#pragma unroll 1
      do step(mask, distance);
      while ((distance *= 2) < count_);
    });
  }

  // A mask that differs among a warp's lanes costs a slow check at every exchange. If the whole
  // warp has come here together, then all its lanes see that, and can exchange as one.
  template <class Use>
  JAX_SAMPLE_INLINE void with_mask(Use use) const {
    if (count_ == 1) return;
    if (__builtin_expect(__activemask() == kAllLanes, true)) {
      use(kAllLanes);
    } else {
      use(kAllLanes >> (kWarp - count_) << (threadIdx.x & (kWarp - count_)));
    }
  }

  template <class T>
  static JAX_SAMPLE_INLINE T exchange(uint32_t mask, T value, uint32_t distance) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(mask, word, distance);
    memcpy(&value, words, sizeof(T));
    return value;
  }

  const uint32_t count_;
};

}  // namespace jax_sample::cuda
