// One thread's share of the draw, which puts off the exact score and its two accurate logarithms.
//
// A token meets up to three tests, each dearer and rarer than the last: its random bits alone, an
// estimate of its score, and the exact score. Only the last ever decides between close rivals.
#pragma once

#include "core/draw.h"

namespace jax_sample::cuda {

class Contestant {
 public:
  // No token that is entered has a logit above `highest_logit`.
  JAX_SAMPLE_INLINE Contestant(const Draw& draw, Entry best, float highest_logit)
      : draw_(draw),
        best_(best),
        lead_(Draw::score(best) * kLog2E),
        to_tail_(draw.noise.high ? 0 : ~0u) {
    const float heaviest = draw.scale.log2_weight(highest_logit);
    tail_limit_ = __float2uint_ru(exp2f(heaviest - lead_ + 32.01f) + 512);
  }

  // False if the token's noise could not make it win even with the highest logit.
  JAX_SAMPLE_INLINE bool screen(uint32_t token) {
    tail_bits_ = draw_.noise.bits(token) ^ to_tail_;
    return tail_bits_ <= tail_limit_;
  }

  // Enters the token that was screened last.
  JAX_SAMPLE_INLINE void enter(float logit, int32_t token) {
    constexpr float kLog2OfLn2 = -0.52876637f;
    const float u = uniform_of<float>(tail_bits_ ^ to_tail_), tail = draw_.noise.tail(u);
    const float estimate =
        draw_.scale.log2_weight(logit) - fast_log2(-fast_log2(1 - tail)) - kLog2OfLn2;
    const bool trusted = tail >= kLeastTrustedTail && tail < 1;
    if (trusted && fabsf(estimate - lead_) > kMargin) {
      if (estimate > lead_) lead_ = estimate, leader_ = {logit, token, u};
    } else if (draw_.may_reach_with((lead_ - kMargin) * (1 / kLog2E), logit, u)) {
      best_ = greater(best_, draw_.entry(logit, token, u));
    }
  }

  JAX_SAMPLE_INLINE Entry finish() const {
    return leader_.token < 0 ? best_
                             : greater(best_, draw_.entry(leader_.logit, leader_.token, leader_.u));
  }

 private:
  // The fast logarithm is within 2^-22 near 1, and "high" noise adds under 2^-23 to the tail. From
  // this tail up, that leaves an estimate within 0.001 of the score, both in powers of two.
  static constexpr float kLeastTrustedTail = 0x1p-11f, kMargin = 0.004f;

  static JAX_SAMPLE_INLINE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  const Draw& draw_;
  Entry best_;  // of the exact scores
  float lead_;  // the highest estimate, in powers of two
  const uint32_t to_tail_;
  uint32_t tail_limit_, tail_bits_;
  struct {
    float logit;
    int32_t token = -1;
    float u;
  } leader_;
};

}  // namespace jax_sample::cuda
