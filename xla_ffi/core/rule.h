// The rule, for one row: from its settings to its cut, its token and its log-probabilities.
// Every native route runs this. All of a row's threads run it in step and reach the same decisions.
// `Row` is a StreamedRow, the CUB pipeline's sorted row, or a row of the tiled route. It has:
//
//   lane(), lanes(), at(token), state(), maximum(), first()
//   kSelects                                whether it can make top-k's and top-p's cuts. If so:
//   with_top_k(k, scale, last_use, then)    see StreamedRow for these three
//   nested_sums(outer, inner, scale)
//   list_first(count, scale, emit)
#pragma once

#include "core/draw.h"
#include "core/row_state.h"
#include "core/settings.h"

namespace jax_sample {

template <Task kTask, class Row>
class Rule {
 public:
  using Value = typename Row::Value;
  using SortKey = SortKeyOf<Value>;

  static JAX_SAMPLE_INLINE void apply(const Problem& problem, uint32_t number, Row& row,
                                      const Settings& settings) {
    const Value maximum = row.maximum();
    if (is_valid(settings, maximum)) {
      Rule(problem, number, row, settings, maximum).solve();
    } else {
      write_invalid(problem, number, row);
    }
  }

 private:
  JAX_SAMPLE_INLINE Rule(const Problem& problem, uint32_t number, Row& row,
                         const Settings& settings, Value maximum)
      : problem_(problem), number_(number), row_(row), settings_(settings), state_(row.state()) {
    const Scale<Value> filter(maximum, filter_temperature(problem, settings),
                              problem.vocab.weight_unit);
    state_.write([&](auto& state) { state.filter = filter; });
  }

  JAX_SAMPLE_INLINE const Scale<Value>& filter() const { return state_->filter; }

  JAX_SAMPLE_INLINE Scale<Value> scale_at(float temperature) const {
    return {filter().maximum, temperature, problem_.vocab.weight_unit};
  }

  JAX_SAMPLE_INLINE Draw draw() const {
    return {scale_at(draw_temperature(settings_)), problem_.noise_of(number_, settings_)};
  }

  // The scale of the log-probabilities that were asked for.
  JAX_SAMPLE_INLINE Scale<Value> logprob_scale() const {
    return scale_at(logprob_temperature(problem_, settings_));
  }

  // Only "filtered" needs the weight of the kept tokens. The others take any scale's count.
  JAX_SAMPLE_INLINE Scale<Value> sum_scale() const {
    return wants_filtered() ? logprob_scale() : filter();
  }

  JAX_SAMPLE_INLINE void solve() {
    int32_t token = -1;
    if (kTask == Task::kLogprobs && !draws() && !needs_cut()) {
      keep({});
    } else if (is_greedy(settings_)) {
      const SortKey first = row_.first();
      token = Order<Value>::index(first);
      if (kTask == Task::kLogprobs) keep({first, {Weight(filter().unit), 1}});
    } else if constexpr (!Row::kSelects) {
      token = row_.draw(after_min_p({filter().finite_cut()}).cut, draw());
    } else {
      token = row_.with_top_k(top_k_of(problem_, settings_), filter(),
                              /*last_use=*/kTask == Task::kSample,
                              [&](auto& head, SortKey cut) { return choose(head, cut); });
    }
    if (row_.lane() == 0) problem_.token.set(number_, token);
    if constexpr (kTask == Task::kLogprobs) write_logprobs(token);
  }

  // The steps after top-k. `head` holds at least the tokens that `cut` keeps.
  template <class Head>
  JAX_SAMPLE_INLINE int32_t choose(Head& head, SortKey cut) {
    if constexpr (kTask == Task::kRandomSample) {
      return Order<Value>::index(invert_running_weight(head, cut));
    } else if constexpr (!Head::kSorted) {
      return draw_until_kept(head, cut);
    } else {
      Prefix<Value> kept = {cut};
      if (settings_.top_p < 1) kept = head.prefix_holding(settings_.top_p, cut, filter());
      kept = after_min_p(kept);
      if constexpr (kTask == Task::kLogprobs) {
        if (lacks_sum(kept)) kept.sum = head.sum(kept.cut, sum_scale());
        keep(kept);
      }
      return draws() ? head.draw(kept.cut, draw()) : -1;
    }
  }

  JAX_SAMPLE_INLINE void keep(Prefix<Value> kept) {
    state_.write([&](auto& state) { state.kept = kept; });
  }

  // This also forgets a sum that no longer holds, or is not on the scale that the results need.
  JAX_SAMPLE_INLINE Prefix<Value> after_min_p(Prefix<Value> kept) const {
    const SortKey likely = is_zero(settings_.min_p) ? 0 : filter().cut_at(min_p_least_z(settings_));
    const bool holds = kTask == Task::kLogprobs && likely <= kept.cut &&
                       sum_scale().temperature == filter().temperature;
    return {max(kept.cut, likely), holds ? kept.sum : WeightAndCount{}};
  }

  // InfiniCore's rule, in which top-p is a share of the whole row.
  template <class Head>
  JAX_SAMPLE_INLINE SortKey invert_running_weight(Head& head, SortKey cut) {
    double share = min(settings_.top_p, 1.0f);
    if (share < 1 && cut != filter().finite_cut()) {
      const NestedSums row = row_.nested_sums(filter().finite_cut(), cut, filter());
      share = min(share * (double(row.outer) / double(row.inner.weight)), 1.0);
    }
    return head.prefix_holding(share * settings_.random_val, cut, filter()).cut;
  }

  // A token needs no exact nucleus. The winner among a few tokens too many is the winner among the
  // kept ones if it is kept itself; if it is not, neither is any token after it.
  JAX_SAMPLE_INLINE int32_t draw_until_kept(Row& row, SortKey top_k_cut) {
    Prefix<Value> kept = {top_k_cut};
    SortKey sure = 0;
    if (settings_.top_p < 1) {
      const auto bracket = row.bracket(top_k_cut, settings_.top_p, filter());
      if (needs_cut()) {
        kept = row.prefix_holding(settings_.top_p, top_k_cut, filter(), bracket.window);
      } else {
        kept = {bracket.window.lowest}, sure = bracket.sure;
      }
    }
    kept = after_min_p(kept);
    state_.write([&](auto& state) {
      state.kept = kept, state.top_k_cut = top_k_cut, state.surely_kept = sure;
    });
    if (!draws()) return -1;
    while (true) {
      const int32_t token = row.draw(state_->kept.cut, draw());
      if (state_->kept.cut >= state_->surely_kept) return token;
      const SortKey winner = Order<Value>::sort_key(row.at(token), token);
      if (winner >= state_->surely_kept) return token;
      keep({winner + 1});
      const NestedSums weights = row.nested_sums(state_->top_k_cut, winner + 1, filter());
      if (weights.inner.weight < share_of(settings_.top_p, weights.outer)) return token;
    }
  }

  JAX_SAMPLE_INLINE bool draws() const { return kTask == Task::kSample || problem_.key; }

  JAX_SAMPLE_INLINE bool needs_cut() const {
    return kTask == Task::kLogprobs &&
           (problem_.num_kept || problem_.cut_logit || problem_.cut_index || wants_filtered());
  }

  JAX_SAMPLE_INLINE bool wants_logprobs() const { return problem_.logprob || problem_.top_n(); }

  JAX_SAMPLE_INLINE bool wants_filtered() const {
    return wants_logprobs() && problem_.kind == LogprobKind::kFiltered;
  }

  JAX_SAMPLE_INLINE bool lacks_sum(const Prefix<Value>& kept) const {
    return (problem_.num_kept && !kept.sum.count) || (wants_filtered() && !kept.sum.weight);
  }

  JAX_SAMPLE_INLINE void write_logprobs(int32_t drawn) {
    constexpr SortKey kNothing = Order<Value>::kNothing;
    const Problem& p = problem_;
    const Prefix<Value>& known = state_->kept;
    const Scale<Value> scale = logprob_scale();
    const SortKey cut = known.cut, support = wants_filtered() ? cut : scale.finite_cut();
    const NestedSums found =
        row_.nested_sums(wants_logprobs() && !wants_filtered() ? support : kNothing,
                         lacks_sum(known) ? cut : kNothing, scale);
    const WeightAndCount kept = lacks_sum(known) ? found.inner : known.sum;
    if (row_.lane() == 0) {
      p.num_kept.set(number_, int32_t(kept.count));
      p.row_max.set(number_, filter().maximum);
      p.cut_logit.set(number_, Order<Value>::value(cut));
      p.cut_index.set(number_, Order<Value>::index(cut));
    }
    if (!wants_logprobs()) return;

    const float log_total = scale.log_of(wants_filtered() ? kept.weight : found.outer);
    const auto logprob_of = [&](SortKey key) {
      return key >= support ? scale.z(Order<Value>::value(key)) - log_total : -kInfinity;
    };

    if (p.logprob && row_.lane() == 0) {
      const int32_t token = p.given_token ? *p.row_of(p.given_token, number_, 1) : drawn;
      const bool exists = token >= 0 && token < p.vocab.size;
      p.logprob.set(number_,
                    exists ? logprob_of(Order<Value>::sort_key(row_.at(token), token)) : kNaN);
    }
    if (p.top_n()) {
      row_.list_first(p.top_n(), filter(), [&](int32_t position, SortKey key) {
        p.top_tokens.set(number_, position, Order<Value>::index(key));
        p.top_logprobs.set(number_, position, logprob_of(key));
      });
    }
  }

  static JAX_SAMPLE_INLINE void write_invalid(const Problem& p, uint32_t number, Row& row) {
    if (row.lane() == 0) p.token.set(number, -1);
    if constexpr (kTask == Task::kLogprobs) {
      if (row.lane() == 0) {
        p.num_kept.set(number, 0);
        p.row_max.set(number, kNaN);
        p.cut_logit.set(number, kNaN);
        p.cut_index.set(number, -1);
        p.logprob.set(number, kNaN);
      }
      for (int64_t position = row.lane(); position < p.top_n(); position += row.lanes()) {
        p.top_tokens.set(number, position, -1);
        p.top_logprobs.set(number, position, kNaN);
      }
    }
  }

  const Problem& problem_;
  const uint32_t number_;
  Row& row_;
  const Settings& settings_;
  decltype(row_.state()) state_;
};

}  // namespace jax_sample
