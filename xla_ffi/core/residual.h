// The rule of speculative decoding, for one sequence whose rows' statistics are known: which
// drafted tokens are accepted, and the weights of the last draw.
#pragma once

#include "core/any_logits.h"
#include "core/draw.h"
#include "core/settings.h"
#include "core/verification.h"

namespace jax_sample {

// The target's or the draft's distribution at one position. It is complete after read_statistics.
class Distribution {
 public:
  // `columns` is null, or has an entry for each token that may be asked about.
  JAX_SAMPLE_INLINE Distribution(const Problem& p, uint32_t row, const int32_t* columns = nullptr)
      : logits_{p, row},
        columns_(columns),
        edits_(p.edits_of(row)),
        scale_(0, draw_temperature(p.settings_of(row)), p.vocab.weight_unit) {}

  JAX_SAMPLE_INLINE void read_statistics(const Problem& p, uint32_t row) {
    scale_.maximum = p.row_max.data[row], log_total_ = p.log_total.data[row];
    // An invalid row's index is -1, which no sort key can hold.
    cut_ = p.cut_logit
               ? Order<float>::sort_key(p.cut_logit.data[row], max(p.cut_index.data[row], 0))
               : scale_.finite_cut();
  }

  JAX_SAMPLE_INLINE const AnyLogits<float>& unedited() const { return logits_; }
  JAX_SAMPLE_INLINE const Edits& edits() const { return edits_; }
  JAX_SAMPLE_INLINE const Scale<float>& scale() const { return scale_; }
  JAX_SAMPLE_INLINE SortKeyOf<float> cut() const { return cut_; }
  JAX_SAMPLE_INLINE float log_total() const { return log_total_; }
  JAX_SAMPLE_INLINE bool is_valid() const { return scale_.maximum == scale_.maximum; }

  // A token's final logit, or -inf if it is not in the row. This needs no statistics.
  JAX_SAMPLE_INLINE float logit(int32_t token) const {
    const int32_t column = columns_ && token >= 0 ? columns_[token] : token;
    if (!logits_.has(column)) return -kInfinity;
    const float unedited = logits_.at(column);
    return edits_.has(column) ? edits_.value(column) : unedited;
  }

  // The same, but -inf too if the token is not kept.
  JAX_SAMPLE_INLINE float kept_logit(int32_t token) const { return if_kept(logit(token), token); }

  JAX_SAMPLE_INLINE float logprob(float logit, int32_t token) const {
    return scale_.z(if_kept(logit, token)) - log_total_;
  }

  // This is 1 for the row's maximum.
  JAX_SAMPLE_INLINE float weight(float kept_logit) const {
    return kept_logit > -kInfinity ? scale_.exp_z(kept_logit) : 0;
  }

  JAX_SAMPLE_INLINE float if_kept(float logit, int32_t token) const {
    return Order<float>::sort_key(logit, max(token, 0)) >= cut_ ? logit : -kInfinity;
  }

  // Whether each token's logit is just the one that is stored at its index.
  JAX_SAMPLE_INLINE bool is_as_stored() const {
    return !columns_ && !edits_.count && !logits_.mask.present() && logits_.soft_cap.is_uncapped();
  }

 private:
  AnyLogits<float> logits_;
  const int32_t* columns_;
  Edits edits_;
  Scale<float> scale_;
  SortKeyOf<float> cut_ = 0;
  float log_total_ = 0;
};

class Sequence {
 public:
  JAX_SAMPLE_INLINE Sequence(const Verification& v, uint32_t number)
      : v_(v), number_(number), settings_(v.sequences.settings_of(number)) {}

  JAX_SAMPLE_INLINE const Verification& verification() const { return v_; }
  JAX_SAMPLE_INLINE uint32_t length() const { return v_.draft_tokens.width; }
  JAX_SAMPLE_INLINE uint32_t target_row(uint32_t at) const { return number_ * (length() + 1) + at; }
  JAX_SAMPLE_INLINE uint32_t draft_row(uint32_t at) const { return number_ * length() + at; }

  // The token drafted for this position, or -1 if there is none.
  JAX_SAMPLE_INLINE int32_t drafted(uint32_t at) const {
    if (at == length()) return -1;
    const int32_t token = v_.sequences.row_of(v_.draft_tokens, number_, length())[at];
    return uint32_t(token) < v_.target.vocab.row_stride ? token : -1;
  }

  JAX_SAMPLE_INLINE Distribution draft_at(uint32_t at) const {
    const Operand<int32_t>& columns = v_.draft_columns;
    return {v_.draft, draft_row(at),
            columns ? v_.sequences.row_of(columns, number_, columns.width) : nullptr};
  }

  JAX_SAMPLE_INLINE float uniform(uint32_t at) const { return noise(0, length()).uniform(at); }
  JAX_SAMPLE_INLINE Noise last_draws_noise() const { return noise(1, v_.target.vocab.noise_width); }

  // `stop` is -1 for an invalid sequence.
  JAX_SAMPLE_INLINE void write(int32_t stop, int32_t drawn, uint32_t lane, uint32_t lanes) const {
    if (lane == 0) v_.num_accepted.set(number_, stop);
    for (int64_t at = lane; at < v_.verified_tokens.width; at += lanes) {
      v_.verified_tokens.set(number_, at, at < stop ? drafted(at) : at == stop ? drawn : -1);
    }
  }

 private:
  // The sequence's row in an array of this width, under key number `half` of jax.random.split.
  JAX_SAMPLE_INLINE Noise noise(uint32_t half, uint32_t width) const {
    Noise noise = v_.sequences.noise_of(number_, settings_, width);
    const ThreefryWords<uint32_t> key = threefry(noise.key0, noise.key1, 0u, half);
    noise.key0 = key.first, noise.key1 = key.second;
    return noise;
  }

  const Verification& v_;
  const uint32_t number_;
  const Settings settings_;
};

// One position of a sequence. The constructor does all that needs no statistics, so that a GPU can
// run it while they are still being made.
class Position {
 public:
  enum class Verdict { kAccepted, kStop, kInvalid };

  JAX_SAMPLE_INLINE Position(const Sequence& sequence, uint32_t at)
      : token(sequence.drafted(at)),
        has_draft_row(token >= 0 && sequence.verification().draft.logits),
        target(sequence.verification().target, sequence.target_row(at)),
        draft(has_draft_row ? sequence.draft_at(at) : target),
        sequence_(sequence),
        at_(at),
        target_logit_(target.logit(token)),
        draft_logit_(has_draft_row ? draft.logit(token) : 0),
        uniform_(sequence.uniform(at)) {}

  // This reads the statistics of the target's row, and of the draft's if there is one.
  JAX_SAMPLE_INLINE Verdict judge() {
    const Verification& v = sequence_.verification();
    target.read_statistics(v.target, sequence_.target_row(at_));
    if (has_draft_row) draft.read_statistics(v.draft, sequence_.draft_row(at_));
    if (!target.is_valid() || !draft.is_valid()) return Verdict::kInvalid;
    if (token < 0) return Verdict::kStop;
    const float log_p = target.logprob(target_logit_, token);
    const float log_q = has_draft_row ? draft.logprob(draft_logit_, token) : 0;
    ratio = log_q > -kInfinity ? accurate_exp(log_p - log_q) : 0;
    return uniform_ < ratio ? Verdict::kAccepted : Verdict::kStop;
  }

  const int32_t token;  // the drafted one, or -1
  const bool has_draft_row;
  Distribution target;
  Distribution draft;  // a valid stand-in that means nothing, unless has_draft_row
  float ratio = -1;    // p / q of the drafted token, once a valid position that has one is judged

 private:
  const Sequence& sequence_;
  const uint32_t at_;
  const float target_logit_, draft_logit_, uniform_;
};

// The last draw, from max(p - q, 0). Its weights are on the target's scale and are never more than
// the target's own, so all of a Draw's bounds on a score hold for it too. It does not point into
// the Verification, so one kernel can leave it for the next.
class Residual : public Draw {
 public:
  // A candidate that every token with any weight beats, since log(2^-149) is -103.3.
  static JAX_SAMPLE_INLINE Candidate worst() {
    return Order<float>::at_least(-104 + Noise::kLeast);
  }

  // The position must have been judged.
  JAX_SAMPLE_INLINE Residual(const Position& stop, const Noise& last_draws_noise)
      : target(stop.target),
        size(target.unedited().size),
        rejected_(stop.token),
        has_draft_row_(stop.has_draft_row),
        draft_(stop.draft),
        to_targets_scale_(accurate_exp(target.log_total() - draft_.log_total())) {
    scale = target.scale(), noise = last_draws_noise;
  }

  static JAX_SAMPLE_INLINE Residual at(const Sequence& sequence, uint32_t stop) {
    Position position(sequence, stop);
    position.judge();
    Residual residual = {position, sequence.last_draws_noise()};
    if (const BlockPosition* positions = sequence.verification().positions)
      residual.scale_target_by(positions[sequence.target_row(stop)].survival);
    return residual;
  }

  // From now on the draw is from the target itself. That is the rule when p - q leaves nothing.
  JAX_SAMPLE_INLINE void ignore_draft() { rejected_ = -1, has_draft_row_ = false; }

  // From now on it is from max(share * p - q, 0). The weights are those over `share`.
  JAX_SAMPLE_INLINE void scale_target_by(float share) {
    to_targets_scale_ = min(to_targets_scale_ / share, FLT_MAX);
  }

  // It is null if there is no draft's row to subtract.
  JAX_SAMPLE_INLINE const Distribution* draft() const { return has_draft_row_ ? &draft_ : nullptr; }

  // `logit` is the target's kept_logit.
  JAX_SAMPLE_INLINE float rest(float logit, int32_t token) const {
    const float p = target.weight(logit);
    if (!has_draft_row_ || p == 0) return token == rejected_ ? 0 : p;
    return rest_after(p, draft_.kept_logit(token));
  }

  JAX_SAMPLE_INLINE float rest_after(float p, float draft_logit) const {
    const float rest = p - draft_.weight(draft_logit) * to_targets_scale_;
    // Equal distributions must leave nothing, even if they were rounded differently.
    return rest > 1e-6f * p ? rest : 0;
  }

  // Nearly all tokens lose on the target's weight, and their draft logit is never read.
  JAX_SAMPLE_INLINE bool may_win(float score, float logit, uint32_t token) const {
    return may_reach(score, logit, float(bit_cast<int32_t>(noise.tail(noise.uniform(token)))));
  }

  // As Draw's.
  JAX_SAMPLE_INLINE Candidate consider(Candidate best, float logit, int32_t token) const {
    const float u = noise.uniform(uint32_t(token));
    if (!may_win(score(best), logit, token)) return best;
    return consider_with(noise.gumbel(token, u), best, logit, token);
  }

  JAX_SAMPLE_INLINE Candidate consider_with(float gumbel, Candidate best, float logit,
                                            int32_t token) const {
    const float weight = rest(logit, token);
    if (!(weight > 0)) return best;
    return max(best, Order<float>::sort_key(accurate_log(weight) + gumbel, token));
  }

  // A token's weight in a cdf draw.
  JAX_SAMPLE_INLINE Weight weight(float logit, int32_t token) const {
    return logit > -kInfinity ? round_weight(rest(logit, token) * scale.unit) : 0;
  }

  // As LogitSource's, with the target's kept logits.
  template <int kCount>
  JAX_SAMPLE_INLINE void read(uint32_t first, uint32_t marks, float (&logits)[kCount]) const {
    for (int at = 0; at < kCount; ++at)
      logits[at] = marks >> at & 1 ? target.kept_logit(first + at) : -kInfinity;
  }

  const Distribution target;
  const int32_t size;

 private:
  int32_t rejected_;
  bool has_draft_row_;
  const Distribution draft_;  // a stand-in that is never read, unless has_draft_row_
  float to_targets_scale_;
};

}  // namespace jax_sample
