// Block verification, which is algorithm 2 of Sun et al., "Block Verification Accelerates
// Speculative Decoding" (2024).
//
// The first i tokens survive with the probability s[i] = min(s[i - 1] * p / q, 1). With r the total
// of max(s[i] * p - q, 0) at the next position, they are accepted if their uniform number is under
// r / (r + 1 - s[i]), or at the draft's end under s[i]. The longest accepted prefix wins.
//
// That bound is at most s[i], and is 1 where s[i] is. So most positions are decided without r,
// which takes a pass over two rows. The others are in doubt.
#pragma once

#include <new>

#include "core/residual.h"

namespace jax_sample {

class BlockRule {
 public:
  JAX_SAMPLE_INLINE explicit BlockRule(const Sequence& sequence)
      : sequence_(sequence),
        positions_(sequence.verification().positions + sequence.target_row(0)) {}

  static JAX_SAMPLE_INLINE Residual& residual_of(SequenceState& state) {
    return *reinterpret_cast<Residual*>(state.residual);
  }

  // This comes first, for each position that may be reached. An invalid one ends the draft, so it
  // spoils its sequence only as often as sampling token by token would reach it.
  JAX_SAMPLE_INLINE void record(uint32_t at, const Position& judged) const {
    BlockPosition& own = positions_[at];
    own.ratio = judged.ratio, own.uniform = at ? sequence_.uniform(at - 1) : 0;
    own.doubt = {};  // A GPU copies all of it, padding too.
    new (own.doubt.residual) Residual(judged, {});
  }

  // Whether the position after this recorded one may be reached.
  JAX_SAMPLE_INLINE bool goes_on(uint32_t at) const { return positions_[at].ratio > 0; }

  // Marks the positions in doubt, and returns the length of the longest prefix that is accepted
  // without them.
  JAX_SAMPLE_INLINE uint32_t find_doubts() const {
    uint32_t sure = 0;
    float survival = 1;
    for (uint32_t at = 0; at <= sequence_.length(); ++at) {
      BlockPosition& own = positions_[at];
      const bool passes = survival > 0 && own.uniform < survival;
      if (passes && (survival == 1 || own.ratio < 0)) sure = at;
      own.survival = survival, own.doubt.stop = passes ? int32_t(at) : -1;
      if (passes) residual_of(own.doubt).scale_target_by(survival);
      survival = survival > 0 && goes_on(at) ? min(survival * own.ratio, 1.0f) : 0;
    }
    for (uint32_t at = 0; at <= sure; ++at) positions_[at].doubt.stop = -1;
    return sure;
  }

  // The length of the accepted prefix. weigh(state) gives the weight of a residual in doubt.
  template <class Weigh>
  JAX_SAMPLE_INLINE uint32_t stop(uint32_t sure, Weigh weigh) const {
    for (uint32_t at = sequence_.length(); at > sure; --at) {
      BlockPosition& own = positions_[at];
      if (own.doubt.stop < 0) continue;
      const Distribution& target = residual_of(own.doubt).target;
      const float share = float(weigh(own.doubt)) / target.scale().unit;
      const float rest = own.survival * share * accurate_exp(-target.log_total());
      if (own.uniform * (rest + (1 - own.survival)) < rest) return at;
    }
    return sure;
  }

 private:
  const Sequence& sequence_;
  BlockPosition* const positions_;
};

}  // namespace jax_sample
