// The argmax of the Gumbel draw, taken on estimates, which spare it two accurate logarithms a
// token.
//
// Most tokens lose on their random bits alone. The others get an estimate of their score, divided
// by log(2). Estimates never decide between two close scores: they only report that the result is
// ambiguous, and the caller then draws again with exact scores. So the margins here are what makes
// the draw exact, and each is derived where it stands.
#pragma once

#include "core/draw.h"
#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

// The best estimate among some tokens.
struct alignas(8) ApproxBest {
  static constexpr float kUnits = 0x1p16f;  // in one whole step of an estimate
  static constexpr uint32_t kZero = 1u << 31, kAmbiguous = 1u << 31;
  // Estimates that are made without the row's maximum can be far from 0, and hold only up to this
  // size. A float32 below 4096 is rounded by at most 2^-13, so the handful of operations behind a
  // decision to prune err by under 0.002. That is within kLog2WordRange's slack of 0.01, and within
  // the slack of Noise::most, which is 0.025 in these terms.
  static constexpr float kLargestEstimate = 4096;
  // log2 of the number of 32-bit words, plus a slack for the rounding of the bounds that use it.
  static constexpr float kLog2WordRange = 32.01f;

  uint32_t level;  // the estimate in fixed point, with kZero added so that it orders as unsigned
  uint32_t token;  // with kAmbiguous set if another token's estimate is too close to tell

  static JAX_SAMPLE_INLINE uint32_t level_of(float estimate) {
    return __float2int_rn(estimate * kUnits) + kZero;
  }

  JAX_SAMPLE_INLINE float estimate() const { return int32_t(level - kZero) * (1 / kUnits); }
  JAX_SAMPLE_INLINE bool is_certain() const { return !(token & kAmbiguous); }

  // Whether the exact scores could be in the other order. The margin has two parts.
  //
  // The noise: the inner logarithm in ApproxArgmax::consider is within 4e-5 of itself, which moves
  // the outer one by 4e-5 / log(2), or 3.8 units. The outer logarithm's own error and the rounding
  // to a level add about 1 more. So two estimates err by under 10 units together. The margin
  // doubles that, which also covers the rounding of the exact float32 scores, at about 1 unit.
  //
  // The size: each estimate is rounded twice, as a product and as a sum, by at most 2^-24 of
  // itself. For two estimates that makes 2^-22 of the level, and the margin is 2^-21 of it.
  JAX_SAMPLE_INLINE bool is_close(uint32_t lower_level) const {
    return level - lower_level <= 20 + (uint32_t(abs(int32_t(level - kZero) / 2)) >> 20);
  }

  JAX_SAMPLE_INLINE ApproxBest merge(ApproxBest other) const {
    ApproxBest better = other.level > level ? other : *this;
    if (better.is_close(min(level, other.level))) better.token |= kAmbiguous;
    return better;
  }
};

template <>
JAX_SAMPLE_INLINE ApproxBest warp_reduce<Max, ApproxBest>(ApproxBest own) {
  ApproxBest best = {warp_reduce<Max>(own.level)};
  const bool close = best.is_close(own.level);
  best.token = warp_reduce<Max>(close ? own.token : 0);
  if (__popc(__ballot_sync(kAllLanes, close)) > 1) best.token |= ApproxBest::kAmbiguous;
  return best;
}

// The two things that a draw's first pass reduces, so that they take one barrier.
struct alignas(16) BestAndMax {
  ApproxBest best;
  uint32_t max_bits;  // `ordered`, and shifted so that they order as unsigned

  // A NaN must be max_or_nan's.
  static JAX_SAMPLE_INLINE BestAndMax of(ApproxBest best, float maximum) {
    return {best, ordered(__float_as_int(maximum)) ^ 1u << 31};
  }

  JAX_SAMPLE_INLINE float maximum() const { return __int_as_float(ordered(max_bits ^ 1u << 31)); }
};

template <>
JAX_SAMPLE_INLINE BestAndMax warp_reduce<Max, BestAndMax>(BestAndMax own) {
  return {warp_reduce<Max>(own.best), warp_reduce<Max>(own.max_bits)};
}

// One thread's share of the draw.
class ApproxArgmax {
 public:
  static constexpr int kRun = 4;  // tokens hashed side by side, to hide the hash's latency

  JAX_SAMPLE_INLINE explicit ApproxArgmax(const Noise& noise) : noise_(noise) {}

  JAX_SAMPLE_INLINE float best_estimate() const { return best_; }

  JAX_SAMPLE_INLINE ApproxBest best() const {
    ApproxBest best = {ApproxBest::level_of(best_), best_token_};
    if (best.is_close(ApproxBest::level_of(runner_up_))) best.token |= ApproxBest::kAmbiguous;
    return best;
  }

  // From now on, try_run passes over tokens whose noise cannot add `least` to their score.
  JAX_SAMPLE_INLINE void require_noise(float least) {
    required_ = bits_with_tail_under(ApproxBest::kLog2WordRange - least);
  }

  // False only if the random bits leave the estimate, logit * rate + noise, clearly below `score`.
  JAX_SAMPLE_INLINE bool may_reach(float score, float logit, float rate, uint32_t bits) const {
    return bits_with_tail_under(fmaf(logit, rate, ApproxBest::kLog2WordRange - score))
        .contains(bits);
  }

  // Hashes a run of tokens, and considers the marked ones if any has the noise required.
  template <int kTokens, class Source, class Log2Weight>
  JAX_SAMPLE_INLINE void try_run(const Source& row, uint32_t first, uint32_t marks,
                                 Log2Weight log2_weight) {
    uint32_t bits[kTokens];
    bool may_win = false;
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      bits[at] = noise_.bits(uint64_t(first) + at);
      may_win |= required_.contains(bits[at]);
    }
    if (!may_win) return;
    float logits[kTokens];
    row.read(first, marks, logits);
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      consider(log2_weight(logits[at], first + at), first + at, bits[at]);
    }
  }

  JAX_SAMPLE_INLINE void consider(float log2_weight, uint32_t token, uint32_t bits) {
    // The noise is -log(-log(1 - tail)). Near 1, the fast logarithm has an absolute error of 2^-22.
    // From a tail of 2^-7 up, its result is at least 0.011, so that is 2.2e-5 of itself. Below, we
    // take two terms of the series, whose remainder is tail^2 / 3, or under 2.1e-5 of itself. With
    // the roundings around them, both are within 4e-5.
    constexpr float kSmallTail = 0x1p-7f;
    float tail = noise_.tail(noise_.uniform_of(bits));
    if (noise_.is_high() && tail < kSmallTail) tail = noise_.refined(token, tail);
    const float series = fmaf(tail, 0.5f * tail, tail);
    const float logarithm = fast_log2((1 - tail) + FLT_MIN) * (-1 / kLog2E);
    consider_estimate(log2_weight - fast_log2(tail < kSmallTail ? series : logarithm), token);
  }

  JAX_SAMPLE_INLINE void consider_estimate(float estimate, uint32_t token) {
    runner_up_ = fmaxf(runner_up_, fminf(estimate, best_));
    if (estimate > best_) best_ = estimate, best_token_ = token;
  }

 private:
  // The noise is at most -log2(tail), so a noise of n needs a tail of at most 2^-n. The argument is
  // log2 of that tail times 2^32.
  JAX_SAMPLE_INLINE BitsRange bits_with_tail_under(float log2_scaled_tail) const {
    return noise_.with_tail_under(__float2uint_ru(fast_exp2(log2_scaled_tail)));
  }

  static JAX_SAMPLE_INLINE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  const Noise& noise_;
  float best_ = -kInfinity, runner_up_ = -kInfinity;
  uint32_t best_token_ = 0;
  BitsRange required_;
};

}  // namespace jax_sample::cuda
