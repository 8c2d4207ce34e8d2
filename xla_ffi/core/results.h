// The results beyond a token, for one row whose cut and token the Rule has found.
#pragma once

#include "core/row_state.h"
#include "core/settings.h"

namespace jax_sample {

// Whether some result needs the total weight of the distribution that `kind` names.
JAX_SAMPLE_INLINE bool wants_softmax(const Problem& p) {
  return p.logprob || p.top_logprobs || p.scored_logprobs || p.log_total || p.entropy;
}

// Whether that distribution is over the kept tokens alone. With no filter, "filtered" is
// "tempered".
JAX_SAMPLE_INLINE bool wants_kept_weight(const Problem& p, const Settings& s) {
  return wants_softmax(p) && p.kind == LogprobKind::kFiltered && !keeps_all(p, s);
}

// Whether `kept` lacks a sum that some result needs.
template <class Value>
JAX_SAMPLE_INLINE bool lacks_sum(const Problem& p, const Settings& s, const Prefix<Value>& kept) {
  return (p.num_kept && !kept.sum.count) || (!kept.sum.weight && wants_kept_weight(p, s));
}

// `Row` is the Rule's. Only Task::kCdfOrScore has the results that describe given tokens.
template <Task kTask, class Row>
class ResultWriter {
  using SortKey = SortKeyOf<float>;
  static constexpr bool kScores = kServes<kTask, Task::kCdfOrScore>;

 public:
  JAX_SAMPLE_INLINE ResultWriter(const Problem& problem, uint32_t number, Row& row)
      : p_(problem), number_(number), row_(row) {}

  JAX_SAMPLE_INLINE void write(const Settings& settings, int32_t drawn) {
    const auto& state = row_.state();
    const Scale<float> scale(state->filter.maximum, logprob_temperature(p_, settings),
                             p_.vocab.weight_unit);
    if (row_.lane() == 0) write_cut(scale.maximum, state->kept.cut);
    const SoftmaxSums sums = sum(settings, scale);
    const float log_total = scale.log_of(sums.total);
    const SortKey support = wants_kept_weight(p_, settings) ? state->kept.cut : scale.finite_cut();
    const auto logprob_of = [&](SortKey key) {
      return key >= support ? scale.z(Order<float>::value(key)) - log_total : -kInfinity;
    };
    const auto logprob_at = [&](int32_t token) {
      return exists(token) ? logprob_of(key_of(token)) : kNaN;
    };

    if (row_.lane() == 0) {
      p_.num_kept.set(number_, int32_t(sums.count));
      p_.log_total.set(number_, log_total);
      if (p_.logprob) {
        const int32_t token = p_.given_token ? *p_.row_of(p_.given_token, number_, 1) : drawn;
        p_.logprob.set(number_, logprob_at(token));
      }
      if (kScores) p_.entropy.set(number_, sums.entropy(log_total));
    }
    if constexpr (kScores) {
      for (int64_t at = row_.lane(); at < p_.scored_logprobs.width; at += row_.lanes()) {
        p_.scored_logprobs.set(number_, at, logprob_at(scored_token(at)));
      }
      write_ranks();
    }
    if constexpr (Row::kSelects || kScores) {
      if (!p_.top_n()) return;
      const ListOrder order = p_.top_logits ? ListOrder::kAny : ListOrder::kRank;
      row_.list_first(p_.top_n(), order, state->filter, [&](int32_t position, SortKey key) {
        p_.top_tokens.set(number_, position, Order<float>::index(key));
        p_.top_logprobs.set(number_, position, logprob_of(key));
        p_.top_logits.set(number_, position, Order<float>::value(key));
      });
    }
  }

  JAX_SAMPLE_INLINE void write_invalid() {
    if (row_.lane() == 0) {
      p_.num_kept.set(number_, 0);
      p_.cut_index.set(number_, -1);
      p_.row_max.set(number_, kNaN), p_.cut_logit.set(number_, kNaN);
      p_.logprob.set(number_, kNaN), p_.entropy.set(number_, kNaN);
      // A part of a split row may have nothing allowed, and must then add nothing to the whole.
      p_.log_total.set(number_, row_.maximum() == -kInfinity ? -kInfinity : kNaN);
    }
    fill(p_.top_tokens, -1), fill(p_.top_logprobs, kNaN), fill(p_.top_logits, kNaN);
    if constexpr (kScores) {
      fill(p_.scored_logprobs, kNaN), fill(p_.scored_ranks, 0), fill(p_.stored_cut, kNaN);
    }
  }

 private:
  JAX_SAMPLE_INLINE bool exists(int32_t token) const {
    return uint32_t(token) < uint32_t(p_.vocab.size);
  }

  JAX_SAMPLE_INLINE SortKey key_of(int32_t token) const {
    return Order<float>::sort_key(row_.at(token), token);
  }

  JAX_SAMPLE_INLINE int32_t scored_token(int32_t position) const {
    return p_.row_of(p_.scored_tokens, number_, p_.scored_tokens.width)[position];
  }

  template <class T>
  JAX_SAMPLE_INLINE void fill(const Result<T>& result, T value) const {
    for (int64_t at = row_.lane(); at < result.width; at += row_.lanes()) {
      result.set(number_, at, value);
    }
  }

  JAX_SAMPLE_INLINE void write_cut(float maximum, SortKey cut) const {
    p_.row_max.set(number_, maximum + 0.0f);  // The sum turns -0, which some routes keep, into 0.
    p_.cut_logit.set(number_, Order<float>::value(cut));
    p_.cut_index.set(number_, Order<float>::index(cut));
    if (kScores && Row::kSelects && p_.stored_cut) {
      const SoftCap::StoredRange range = p_.soft_cap.stored_range(Order<float>::value(cut));
      p_.stored_cut.set(number_, 0, range.least), p_.stored_cut.set(number_, 1, range.greatest);
    }
  }

  // The sums over the distribution that `kind` names, but with the count of the kept tokens. Only
  // those that some result needs are set.
  JAX_SAMPLE_INLINE SoftmaxSums sum(const Settings& settings, const Scale<float>& scale) {
    const auto& state = row_.state();
    const bool over_kept = wants_kept_weight(p_, settings), entropy = kScores && p_.entropy;
    // The pass over the whole row can count it too.
    const bool count_all = p_.num_kept && keeps_all(p_, settings);
    SoftmaxSums sums = {};
    if (count_all || (wants_softmax(p_) && !over_kept)) {
      sums = row_.softmax_sums(scale, {entropy, count_all});
      if (count_all) return sums;
    }
    WeightAndCount kept = state->kept.sum;
    if constexpr (Row::kSelects) {
      if (lacks_sum(p_, settings, state->kept)) {
        kept = row_.nested_sums(Order<float>::kNothing, state->kept.cut, scale).inner;
      }
      if constexpr (kScores) {
        if (over_kept && entropy) sums.surprisal = row_.surprisal(state->kept.cut, scale);
      }
    }
    return {over_kept ? kept.weight : sums.total, sums.surprisal, kept.count};
  }

  JAX_SAMPLE_INLINE void write_ranks() {
    if constexpr (Row::kSelects) {
      // A token's rank is the number of tokens that a cut at that token keeps.
      for (int32_t at = 0; at < p_.scored_ranks.width; ++at) {
        const int32_t token = scored_token(at);
        const int32_t rank = exists(token) ? row_.count_kept(key_of(token)) : 0;
        if (row_.lane() == 0) p_.scored_ranks.set(number_, at, rank);
      }
    }
    // Otherwise this is the tiled route, whose tiles have added up the ranks in the result itself.
  }

  const Problem& p_;
  const uint32_t number_;
  Row& row_;
};

}  // namespace jax_sample
