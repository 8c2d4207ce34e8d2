// The rule, for one row: from its settings to its cut, its token and its log-probabilities.
//
// Every native implementation runs this. `Row` is a StreamedRow or the CUB pipeline's sorted row.
// All of a row's threads run it in step and reach the same decisions.
#pragma once

#include "core/draw.h"
#include "core/problem.h"

namespace jax_sample {

// `max` is NaN if any logit is.
template <class Value>
JAX_SAMPLE_INLINE bool is_valid(const Settings& s, Value max) {
  return max > -kInfinity && s.temperature >= 0 && s.top_p >= 0 && s.min_p >= 0 && s.min_p <= 1 &&
         s.random_val >= 0 && s.random_val <= 1;
}

// Subnormal settings count as zero, as they do anyway on XLA's CPU threads.
JAX_SAMPLE_INLINE bool is_zero(float setting) { return setting < FLT_MIN; }

JAX_SAMPLE_INLINE bool is_greedy(const Settings& s) {
  return is_zero(s.temperature) || s.top_k == 1 || is_zero(s.top_p) || is_zero(s.random_val);
}

JAX_SAMPLE_INLINE float draw_temperature(const Settings& s) {
  return is_zero(s.temperature) ? 1 : s.temperature;
}

JAX_SAMPLE_INLINE float filter_temperature(const Problem& problem, const Settings& s) {
  return problem.temperature_last ? 1 : draw_temperature(s);
}

template <Task kTask, class Row>
class Rule {
 public:
  using Value = typename Row::Value;
  using Rank = RankOf<Value>;

  // `settings` is read only after the row's first pass, so a GPU can fetch the two together.
  static JAX_SAMPLE_INLINE void apply(const Problem& problem, uint32_t number, Row& row,
                                      const Settings& settings) {
    const Value max = row.maximum();
    if (is_valid(settings, max)) {
      Rule(problem, number, row, settings, max).solve();
    } else {
      write_invalid(problem, number, row);
    }
  }

 private:
  struct Choice {
    int32_t token;
    Rank cut;    // only kReport needs it
    Tally kept;  // likewise
  };

  JAX_SAMPLE_INLINE Rule(const Problem& problem, uint32_t number, Row& row,
                         const Settings& settings, Value max)
      : problem_(problem),
        number_(number),
        row_(row),
        settings_(settings),
        filter_(max, filter_temperature(problem, settings), problem.vocab) {}

  JAX_SAMPLE_INLINE Scale<Value> scale_at(float temperature) const {
    return {filter_.max, temperature, problem_.vocab};
  }

  JAX_SAMPLE_INLINE Draw draw() const {
    return {scale_at(draw_temperature(settings_)), problem_.noise_of(number_, settings_)};
  }

  // The scale of the log-probabilities that were asked for.
  JAX_SAMPLE_INLINE Scale<Value> report_scale() const {
    return scale_at(problem_.kind == LogprobKind::kRaw ? 1 : draw_temperature(settings_));
  }

  JAX_SAMPLE_INLINE void solve() {
    Choice choice;
    if (is_greedy(settings_)) {
      const Rank first = row_.first();
      choice = {Order<Value>::index(first), first, {Weight(filter_.unit), 1}};
    } else {
      const int32_t top_k = settings_.top_k < problem_.vocab ? greater(settings_.top_k, 0) : 0;
      choice = row_.with_top_k(top_k, filter_, /*last_use=*/kTask == Task::kSample,
                               [&](auto& head, Rank cut) { return choose(head, cut); });
    }
    if (problem_.token && row_.lane() == 0) problem_.token[number_] = choice.token;
    if constexpr (kTask == Task::kReport) report(choice);
  }

  // The steps after top-k. `head` holds at least the tokens that `cut` keeps.
  template <class Head>
  JAX_SAMPLE_INLINE Choice choose(Head& head, Rank cut) {
    if constexpr (kTask == Task::kRandomSample) {
      return {Order<Value>::index(invert_running_weight(head, cut))};
    } else if constexpr (kTask == Task::kSample && !Head::kSorted) {
      return {draw_until_kept(head, cut)};
    } else {
      if (settings_.top_p < 1) {
        const Weight bar = share_of(settings_.top_p, head.tally(cut, filter_).weight);
        cut = first_reaching(head, cut, bar, settings_.top_p);
      }
      Choice choice = {-1, greater(cut, min_p_cut())};
      if (problem_.key.data) choice.token = head.draw(choice.cut, draw());
      if (kTask == Task::kReport && (problem_.num_kept || reports_filtered())) {
        choice.kept = head.tally(choice.cut, report_scale());
      }
      return choice;
    }
  }

  JAX_SAMPLE_INLINE Rank min_p_cut() const {
    return is_zero(settings_.min_p) ? 0 : filter_.cut_at(accurate_log(settings_.min_p));
  }

  // `bar` is `share` of the weight that `cut` keeps.
  template <class Head>
  JAX_SAMPLE_INLINE Rank first_reaching(Head& head, Rank cut, Weight bar, float share) {
    if constexpr (Head::kSorted) {
      return head.first_reaching(bar);
    } else {
      return head.first_reaching(bar, head.bracket(cut, share, filter_).window, filter_);
    }
  }

  // InfiniCore's rule, in which top-p is a share of the whole row.
  template <class Head>
  JAX_SAMPLE_INLINE Rank invert_running_weight(Head& head, Rank cut) {
    const Weight kept = head.tally(cut, filter_).weight;
    double share = 1;
    if (settings_.top_p < 1) {
      const Rank all = filter_.finite_cut();
      const Weight total = cut == all ? kept : row_.tally(all, filter_).weight;
      share = lesser(settings_.top_p * (double(total) / double(kept)), 1.0);
    }
    share *= settings_.random_val;
    return first_reaching(head, cut, share_of(share, kept), float(share));
  }

  // A token needs no exact nucleus. The winner among a few tokens too many is the winner among the
  // kept ones if it is kept itself; if it is not, neither is any token after it.
  JAX_SAMPLE_INLINE int32_t draw_until_kept(Row& row, Rank top_k_cut) {
    Rank cut = top_k_cut, sure = 0;
    if (settings_.top_p < 1) {
      const auto bracket = row.bracket(top_k_cut, settings_.top_p, filter_);
      cut = bracket.window.lowest, sure = bracket.sure;
    }
    cut = greater(cut, min_p_cut());
    Weight bar = 0;
    while (true) {
      const int32_t token = row.draw(cut, draw());
      if (cut >= sure) return token;
      const Rank winner = Order<Value>::rank(row.at(token), token);
      if (winner >= sure) return token;
      if (bar == 0) bar = share_of(settings_.top_p, row.tally(top_k_cut, filter_).weight);
      cut = winner + 1;
      if (row.tally(cut, filter_).weight < bar) return token;
    }
  }

  JAX_SAMPLE_INLINE bool reports_logprobs() const { return problem_.logprob || problem_.top_n; }

  JAX_SAMPLE_INLINE bool reports_filtered() const {
    return reports_logprobs() && problem_.kind == LogprobKind::kFiltered;
  }

  JAX_SAMPLE_INLINE void report(const Choice& choice) {
    const Problem& p = problem_;
    if (row_.lane() == 0) {
      if (p.num_kept) p.num_kept[number_] = int32_t(choice.kept.count);
      if (p.row_max) p.row_max[number_] = filter_.max;
      if (p.cut_logit) p.cut_logit[number_] = Order<Value>::value(choice.cut);
      if (p.cut_index) p.cut_index[number_] = Order<Value>::index(choice.cut);
    }
    if (!reports_logprobs()) return;

    const Scale<Value> scale = report_scale();
    const Rank support = reports_filtered() ? choice.cut : scale.finite_cut();
    const bool tallied = support == choice.cut && choice.kept.count;
    const float log_total =
        scale.log_of((tallied ? choice.kept : row_.tally(support, scale)).weight);
    const auto logprob_of = [&](Rank rank) {
      return rank >= support ? scale.z(Order<Value>::value(rank)) - log_total : -kInfinity;
    };

    if (p.logprob && row_.lane() == 0) {
      const int32_t token = p.read(p.given_token, number_, choice.token);
      const bool exists = token >= 0 && token < p.vocab;
      p.logprob[number_] = exists ? logprob_of(Order<Value>::rank(row_.at(token), token)) : kNaN;
    }
    if (p.top_n) {
      const uint64_t first = uint64_t(number_) * p.top_n;
      row_.list_first(p.top_n, filter_, [&](int32_t position, Rank rank) {
        p.top_tokens[first + position] = Order<Value>::index(rank);
        p.top_logprobs[first + position] = logprob_of(rank);
      });
    }
  }

  static JAX_SAMPLE_INLINE void write_invalid(const Problem& p, uint32_t number, Row& row) {
    if (p.token && row.lane() == 0) p.token[number] = -1;
    if constexpr (kTask == Task::kReport) {
      if (row.lane() == 0) {
        if (p.num_kept) p.num_kept[number] = 0;
        if (p.row_max) p.row_max[number] = kNaN;
        if (p.cut_logit) p.cut_logit[number] = kNaN;
        if (p.cut_index) p.cut_index[number] = -1;
        if (p.logprob) p.logprob[number] = kNaN;
      }
      for (int64_t position = row.lane(); position < p.top_n; position += row.lanes()) {
        p.top_tokens[uint64_t(number) * p.top_n + position] = -1;
        p.top_logprobs[uint64_t(number) * p.top_n + position] = kNaN;
      }
    }
  }

  const Problem& problem_;
  const uint32_t number_;
  Row& row_;
  const Settings& settings_;
  const Scale<Value> filter_;
};

}  // namespace jax_sample
