// The two ways to draw from the kept tokens.
#pragma once

#include "core/noise.h"
#include "core/weights.h"

namespace jax_sample {

// A token's sort key by its score, which is z plus noise.
using Candidate = SortKeyOf<float>;

// Gumbel-max: the kept token with the highest z + noise wins, and the lowest index wins a tie.
struct Draw {
  Scale<float> scale;
  Noise noise;

  // The tokens down to this z are few, and one of them usually wins.
  static constexpr float kHeavyZ = -5;

  // A candidate that the row's first token is sure to beat, whatever its noise.
  static JAX_SAMPLE_INLINE Candidate worst() { return Order<float>::at_least(Noise::kLeast); }
  static JAX_SAMPLE_INLINE float score(Candidate candidate) {
    return Order<float>::value(candidate);
  }

  // No token past this cut can reach `score`, whatever its noise.
  JAX_SAMPLE_INLINE SortKeyOf<float> reach(float score) const {
    return scale.cut_at(min(score - noise.most(), 0.0f));
  }

  // False only if the token cannot reach `score`. The noise is at most -log(Noise::tail), and this
  // needs no logarithm for that: a float's bit pattern, as a number, is at most
  // 2^23 * (127 + log2 of the float). `tail_bits` is that number. It takes scalars or vectors.
  template <class Floats>
  JAX_SAMPLE_INLINE auto may_reach(float score, Floats logit, Floats tail_bits) const {
    constexpr float kRoundingMargin = 0.01f;
    return scale.log2_weight(logit) - tail_bits * 0x1p-23f >=
           score * kLog2E - (127 + kRoundingMargin);
  }

  JAX_SAMPLE_INLINE Candidate candidate(float logit, int32_t token, float u) const {
    return Order<float>::sort_key(scale.z(logit) + noise.gumbel(token, u), token);
  }

  // The better of `best` and this token.
  JAX_SAMPLE_INLINE Candidate consider(Candidate best, float logit, int32_t token) const {
    const float u = noise.uniform(uint32_t(token));
    const bool may_win = may_reach(score(best), logit, float(bit_cast<int32_t>(noise.tail(u))));
    return may_win ? max(best, candidate(logit, token, u)) : best;
  }
};

// The running weight of the kept tokens in order of index. A cdf draw takes the first token at
// which that exceeds its uniform number times the total.
struct Cdf {
  SortKeyOf<float> cut;
  bool keeps_all;  // whether the row has no filter, so that the cut drops only what has no weight
  Scale<float> scale;
  uint32_t ties;  // as in Prefix; it is 0 unless the row's own Bracket has counted them

  JAX_SAMPLE_INLINE Weight weight(float logit, int32_t token) const {
    return Order<float>::sort_key(logit, token) >= cut ? scale.weight(logit) : 0;
  }
};

}  // namespace jax_sample
