// One thread's share of the draw, made on estimates, which spare it two accurate logarithms.
//
// Most tokens lose on their random bits alone, and the others get an estimate of their score, in
// powers of two. Estimates never decide between close rivals: they only report that there are some.
#pragma once

#include "core/draw.h"
#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

// The best of some tokens.
struct alignas(8) ApproxBest {
  static constexpr float kUnits = 0x1p16f;
  static constexpr uint32_t kZero = 1u << 31, kAmbiguous = 1u << 31;
  // Up to this size, the rounding of an estimate is well within the slack of the pruning.
  static constexpr float kLargestEstimate = 4096;
  // log2 of the range of 32 random bits, and that slack.
  static constexpr float kWholeTail = 32.01f;

  uint32_t level;  // the estimate in fixed point
  uint32_t token;  // with kContested, if another is too close to call

  static JAX_SAMPLE_INLINE uint32_t level_of(float estimate) {
    return __float2int_rn(estimate * kUnits) + kZero;
  }

  JAX_SAMPLE_INLINE float estimate() const { return int32_t(level - kZero) * (1 / kUnits); }
  JAX_SAMPLE_INLINE bool is_certain() const { return !(token & kAmbiguous); }

  // Two estimates err by under 10 units together, and by their own last rounding.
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

  // From now on, only tokens whose noise may add `least` to their score are of interest.
  JAX_SAMPLE_INLINE void require_noise(float least) {
    span_ = __float2uint_ru(fast_exp2(ApproxBest::kWholeTail - least) + 512);
    least_bits_ = noise_.high ? 0 : ~span_;
  }

  // Hashes a run of tokens, and enters the marked ones if any has the noise required.
  template <int kTokens, class Reader, class Log2Weight>
  JAX_SAMPLE_INLINE void try_run(const Reader& reader, uint32_t first, uint32_t marks,
                                 Log2Weight log2_weight) {
    uint32_t bits[kTokens];
    bool may_win = false;
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      bits[at] = noise_.bits(uint64_t(first) + at);
      may_win |= bits[at] - least_bits_ <= span_;
    }
    if (!may_win) return;
    float logits[kTokens];
    reader.read(first, marks, logits);
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      consider(log2_weight(logits[at], first + at), first + at, bits[at]);
    }
  }

  JAX_SAMPLE_INLINE void consider(float log2_weight, uint32_t token, uint32_t bits) {
    // The noise is -log(-log(1 - tail)). Near 1 the fast logarithm is only within 2^-22, so below
    // this tail the inner one is two terms of its series. Either way it is within 4e-5 of itself.
    constexpr float kSmallTail = 0x1p-7f;
    float tail = noise_.tail(uniform_of<float>(bits));
    if (noise_.high && tail < kSmallTail) tail = noise_.refined(token, tail);
    const float series = fmaf(tail, 0.5f * tail, tail);
    const float logarithm = fast_log2((1 - tail) + FLT_MIN) * (-1 / kLog2E);
    consider_estimate(log2_weight - fast_log2(tail < kSmallTail ? series : logarithm), token);
  }

  JAX_SAMPLE_INLINE void consider_estimate(float estimate, uint32_t token) {
    runner_up_ = fmaxf(runner_up_, fminf(estimate, best_));
    if (estimate > best_) best_ = estimate, best_token_ = token;
  }

 private:
  static JAX_SAMPLE_INLINE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  const Noise& noise_;
  float best_ = -kInfinity, runner_up_ = -kInfinity;
  uint32_t best_token_ = 0;
  uint32_t least_bits_ = 0, span_ = ~0u;  // the random bits that give the noise required
};

}  // namespace jax_sample::cuda
