// The rule, for one row: from its settings to its cut and its token.
//
// All native routes run this but the shortcuts that docs/fused-kernel.md names. All of a row's
// threads run it in step and reach the same decisions. `Row` is a StreamedRow, the CUB pipeline's
// sorted row, or a row of the tiled route. StreamedRow describes what it must have:
//
//   lane, lanes, at, state, maximum, first, softmax_sums and invert_cdf;
//   kSelects, which says whether it can make the cuts of top-k and top-p;
//   if it can, with_top_k, nested_sums, surprisal, count_kept and list_first;
//   if it cannot, draw for Gumbel noise, and list_first for Task::kCdfOrScore.
#pragma once

#include "core/draw.h"
#include "core/results.h"

namespace jax_sample {

template <Task kTask, class Row>
class Rule {
 public:
  using Value = typename Row::Value;
  using SortKey = SortKeyOf<Value>;

  // Writes the results, and returns the token. `kTokenOnly` is for a caller that knows the token to
  // be the only result.
  template <bool kTokenOnly = false>
  static JAX_SAMPLE_INLINE int32_t apply(const Problem& problem, uint32_t number, Row& row,
                                         const Settings& settings) {
    const Value maximum = row.maximum();
    const bool valid = is_valid(settings, maximum);
    const int32_t token = valid ? Rule(problem, number, row, settings, maximum).solve() : -1;
    if (row.lane() == 0) problem.token.set(number, token);
    if constexpr (kManyResults && !kTokenOnly) {
      ResultWriter<kTask, Row> writer(problem, number, row);
      valid ? writer.write(settings, token) : writer.write_invalid();
    }
    return token;
  }

 private:
  static constexpr bool kManyResults = kTask == Task::kLogprobs || kTask == Task::kCdfOrScore;
  static constexpr bool kGumbel = kTask == Task::kSample || kTask == Task::kLogprobs;

  JAX_SAMPLE_INLINE Rule(const Problem& problem, uint32_t number, Row& row,
                         const Settings& settings, Value maximum)
      : problem_(problem), number_(number), row_(row), settings_(settings), state_(row.state()) {
    const Scale<Value> filter(maximum, filter_temperature(problem, settings),
                              problem.vocab.weight_unit);
    state_.write([&](auto& state) { state.filter = filter; });
  }

  // The scale on which top-p and min-p weigh.
  JAX_SAMPLE_INLINE const Scale<Value>& filter() const { return state_->filter; }

  JAX_SAMPLE_INLINE Scale<Value> scale_at(float temperature) const {
    return {filter().maximum, temperature, problem_.vocab.weight_unit};
  }

  JAX_SAMPLE_INLINE Draw draw() const {
    return {scale_at(draw_temperature(settings_)), problem_.noise_of(number_, settings_)};
  }

  // The temperature at which the results need the weight of the kept tokens, if they do.
  JAX_SAMPLE_INLINE float sum_temperature() const {
    return wants_kept_weight(problem_, settings_) ? logprob_temperature(problem_, settings_)
                                                  : filter().temperature;
  }

  // Whether some result needs the weight or the number of the kept tokens.
  JAX_SAMPLE_INLINE bool needs_sums() const {
    return kManyResults && lacks_sum(problem_, settings_, Prefix<Value>{});
  }

  // Whether some result needs to know of any given token whether it is kept. A Gumbel draw and the
  // log-probability of its token do not.
  JAX_SAMPLE_INLINE bool needs_cut() const {
    const Problem& p = problem_;
    if (!kManyResults) return false;
    if (p.cut_logit || p.cut_index) return true;
    if (!kGumbel) return p.key || p.stored_cut || needs_sums();
    return (p.top_logprobs || p.given_token) && wants_kept_weight(p, settings_);
  }

  JAX_SAMPLE_INLINE void keep(Prefix<Value> kept) {
    if constexpr (kManyResults) state_.write([&](auto& state) { state.kept = kept; });
  }

  // Returns the token, or -1 if none is drawn. With many results, it leaves the cut in the state.
  JAX_SAMPLE_INLINE int32_t solve() {
    if (kTask == Task::kCdfOrScore && !needs_cut()) {
      keep({});
      return -1;
    }
    if (is_greedy(settings_)) {
      const SortKey first = row_.first();
      keep({first, {Weight(filter().unit), 1}});
      return Order<Value>::index(first);
    }
    int32_t token = -1;
    if constexpr (Row::kSelects) {
      token = row_.with_top_k(top_k_of(problem_, settings_), filter(),
                              /*last_use=*/kTask == Task::kSample,
                              [&](auto& head, SortKey cut) { return choose(head, cut); });
    } else {
      const Prefix<Value> kept = after_min_p({filter().finite_cut()});
      keep(kept);
      if constexpr (kGumbel) token = row_.draw(kept.cut, draw());
    }
    if constexpr (kTask == Task::kCdfOrScore) {
      if (!problem_.key) return -1;
      const Draw cdf = draw();
      token = row_.invert_cdf({state_->kept.cut, keeps_all(problem_, settings_), cdf.scale},
                              cdf.noise.cdf_uniform());
    }
    return token;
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
      // The sorted tokens give the sums more cheaply than a pass over the row would.
      if (kManyResults && lacks_sum(problem_, settings_, kept)) {
        kept.sum = head.sum(kept.cut, scale_at(sum_temperature()));
      }
      keep(kept);
      if constexpr (kGumbel) return head.draw(kept.cut, draw());
      return -1;
    }
  }

  // This also forgets a sum that no longer holds, or is not on the scale that the results need.
  JAX_SAMPLE_INLINE Prefix<Value> after_min_p(Prefix<Value> kept) const {
    const SortKey likely = is_zero(settings_.min_p) ? 0 : filter().cut_at(min_p_least_z(settings_));
    const bool holds =
        kManyResults && likely <= kept.cut && sum_temperature() == filter().temperature;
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

  // A Gumbel draw needs no exact nucleus. It draws from a few tokens too many, and if the winner is
  // kept, it is also the winner among the kept ones. If it is not kept, neither is any token after
  // it, so the draw is repeated among the tokens before it.
  JAX_SAMPLE_INLINE int32_t draw_until_kept(Row& row, SortKey top_k_cut) {
    Prefix<Value> kept = {top_k_cut};
    SortKey sure = 0;
    if (settings_.top_p < 1) {
      const auto bracket =
          row.bracket(top_k_cut, settings_.top_p, filter(), needs_sums() || needs_cut());
      const bool has_sums = bracket.within.count && sum_temperature() == filter().temperature;
      if (!kGumbel || needs_cut() || (needs_sums() && !has_sums)) {
        kept = row.prefix_holding(settings_.top_p, top_k_cut, filter(), bracket);
      } else {
        kept = {bracket.window.lowest, bracket.before + bracket.within}, sure = bracket.sure;
      }
    }
    kept = after_min_p(kept);
    state_.write([&](auto& state) {
      state.kept = kept, state.top_k_cut = top_k_cut, state.surely_kept = sure;
    });
    if constexpr (kGumbel) {
      while (true) {
        const int32_t token = row.draw(state_->kept.cut, draw());
        if (state_->kept.cut >= state_->surely_kept) return token;
        const SortKey winner = Order<Value>::sort_key(row.at(token), token);
        if (winner >= state_->surely_kept) return token;
        state_.write([&](auto& state) { state.kept.cut = winner; });
        const NestedSums weights = row.nested_sums(state_->top_k_cut, winner + 1, filter());
        if (weights.inner.weight < share_of(settings_.top_p, weights.outer)) return token;
        state_.write([&](auto& state) { ++state.kept.cut; });
      }
    } else {
      return -1;
    }
  }

  const Problem& problem_;
  const uint32_t number_;
  Row& row_;
  const Settings& settings_;
  decltype(row_.state()) state_;
};

}  // namespace jax_sample
