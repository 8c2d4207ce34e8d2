// Exact sums of vectors of weights. Only loops.cc may include this.
#pragma once

#include "core/weights.h"
#include "cpu/vectors.h"

namespace jax_sample::cpu {
namespace {

// Adds up weights of at most 2^46, each rounded as by round_weight, without leaving 32-bit lanes.
// Adding a large power of two to a float rounds it, and leaves the result in the mantissa. So one
// addition gives a weight's multiples of 2^23, and another gives what is left.
class WeightSum {
 public:
  // With more terms than this, a lane could overflow.
  static constexpr int32_t kMostTerms = 256;

  JAX_SAMPLE_INLINE void add(Floats weights) {
    const Floats high = weights + kHighRounder;
    high_ += Words(high), low_ += Words(weights - (high - kHighRounder) + kLowRounder);
    ++terms_;
  }

  JAX_SAMPLE_INLINE Weight total() const {
    const auto [even, odd] = lanes();
    return sum_lanes(even + odd);
  }

  // Writes each lane's own sum.
  JAX_SAMPLE_INLINE void store_lanes(Weight* sums) const {
    const auto [even, odd] = lanes();
    for (int pair = 0; pair < kLanes / 2; ++pair)
      sums[2 * pair] = even[pair], sums[2 * pair + 1] = odd[pair];
  }

 private:
  using Weights = Vector<Weight>;

  struct Lanes {
    Weights even, odd;
  };

  JAX_SAMPLE_INLINE Lanes lanes() const {
    // Each low part is left 2^22 too large until it has been widened, so that none is negative.
    const Weights high = Weights(high_ - terms_ * bit_cast<uint32_t>(kHighRounder));
    const Weights low = Weights(low_ - terms_ * bit_cast<uint32_t>(0x1p23f));
    const Weight excess = Weight(terms_) << 22;
    return {((high & UINT32_MAX) << 23) + (low & UINT32_MAX) - excess,
            (high >> 32 << 23) + (low >> 32) - excess};
  }

  // What is left of a weight may be negative, so its rounder is midway between two powers of two.
  static constexpr float kHighRounder = 0x1p46f, kLowRounder = 0x1.8p23f;
  Words high_ = {}, low_ = {};
  uint32_t terms_ = 0;
};

}  // namespace
}  // namespace jax_sample::cpu
