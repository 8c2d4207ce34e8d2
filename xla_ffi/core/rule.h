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
      if (kTask == Task::kAny && gives_only_token(problem.task)) return token;
      ResultWriter<kTask, Row> writer(problem, number, row);
      valid ? writer.write(settings, token) : writer.write_invalid();
    }
    return token;
  }

 private:
  static constexpr bool kManyResults = kServes<kTask, Task::kLogprobs, Task::kCdfOrScore>;
  static constexpr bool kGumbel = kServes<kTask, Task::kSample, Task::kLogprobs>;

  JAX_SAMPLE_INLINE Rule(const Problem& problem, uint32_t number, Row& row,
                         const Settings& settings, Value maximum)
      : problem_(problem), number_(number), row_(row), settings_(settings), state_(row.state()) {
    const Scale<Value> filter(maximum, filter_temperature(problem, settings),
                              problem.vocab.weight_unit);
    state_.write([&](auto& state) { state.filter = filter; });
  }

  JAX_SAMPLE_INLINE Task task() const { return kTask == Task::kAny ? problem_.task : kTask; }
  JAX_SAMPLE_INLINE bool is(Task other) const { return task() == other; }
  JAX_SAMPLE_INLINE bool is_gumbel() const { return draws_by_gumbel(task()); }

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

  // Whether some result needs to know of any given token whether it is kept. A draw and the
  // log-probability of its token do not.
  JAX_SAMPLE_INLINE bool needs_cut() const {
    const Problem& p = problem_;
    if (!kManyResults) return false;
    if (p.cut_logit || p.cut_index || p.stored_cut) return true;
    return (p.top_logprobs || p.given_token || p.scored_logprobs || p.entropy) &&
           wants_kept_weight(p, settings_);
  }

  JAX_SAMPLE_INLINE void keep(Prefix<Value> kept) {
    if constexpr (kManyResults) state_.write([&](auto& state) { state.kept = kept; });
  }

  // Returns the token, or -1 if none is drawn. With many results, it leaves the cut in the state.
  JAX_SAMPLE_INLINE int32_t solve() {
    if (is(Task::kCdfOrScore) && !problem_.key && !needs_sums() && !needs_cut()) {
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
                              [&](auto& head, SortKey cut)
                                  __attribute__((always_inline)) { return choose(head, cut); });
    } else {
      const Prefix<Value> kept = after_min_p({filter().finite_cut()});
      keep(kept);
      if constexpr (kGumbel) token = row_.draw(kept.cut, draw());
    }
    if constexpr (kServes<kTask, Task::kCdfOrScore>) {
      if (!is(Task::kCdfOrScore) || !problem_.key) return token;
      const Draw cdf = draw();
      token = row_.invert_cdf(
          {state_->kept.cut, keeps_all(problem_, settings_), cdf.scale, state_->kept.ties},
          cdf.noise.cdf_uniform());
    }
    return token;
  }

  // The steps after top-k. `head` holds at least the tokens that `cut` keeps.
  template <class Head>
  JAX_SAMPLE_INLINE int32_t choose(Head& head, SortKey cut) {
    const bool by_running_weight = is(Task::kRandomSample);
    const double share = by_running_weight ? random_share(cut) : settings_.top_p;
    Prefix<Value> kept = {cut};
    SortKey sure = 0;
    if (by_running_weight || settings_.top_p < 1) {
      if constexpr (Head::kSorted) {
        kept = head.prefix_holding(share, cut, filter());
      } else {
        kept = nucleus(share, cut, sure);
      }
    }
    if (by_running_weight) return Order<Value>::index(kept.cut);
    if constexpr (kTask != Task::kRandomSample) {
      kept = after_min_p(kept);
      // The sorted tokens give the sums more cheaply than a pass over the row would.
      if constexpr (Head::kSorted && kManyResults) {
        if (lacks_sum(problem_, settings_, kept))
          kept.sum = head.sum(kept.cut, scale_at(sum_temperature()));
      }
      keep(kept);
      if constexpr (kGumbel && Head::kSorted) {
        if (is_gumbel()) return head.draw(kept.cut, draw());
      } else if constexpr (kGumbel) {
        if (is_gumbel()) return draw_until_kept(kept.cut, cut, sure);
      }
    }
    return -1;
  }

  // The tokens that hold `share` of the weight that `cut` keeps. If no result needs the exact cut,
  // this may keep a few more, and then sets `sure` to a cut that keeps none too many.
  JAX_SAMPLE_INLINE Prefix<Value> nucleus(double share, SortKey cut, SortKey& sure) {
    const auto bracket = row_.bracket(cut, float(share), filter(),
                                      is(Task::kCdfOrScore) || needs_sums() || needs_cut());
    const bool has_sums = bracket.within.count && sum_temperature() == filter().temperature;
    if (needs_cut() || ((!is_gumbel() || needs_sums()) && !has_sums))
      return row_.prefix_holding(share, cut, filter(), bracket);
    sure = bracket.sure;
    return {bracket.window.lowest, bracket.before + bracket.within, uint32_t(bracket.within.count)};
  }

  // This also forgets a sum that no longer holds, or is not on the scale that the results need.
  JAX_SAMPLE_INLINE Prefix<Value> after_min_p(Prefix<Value> kept) const {
    const SortKey likely = is_zero(settings_.min_p) ? 0 : filter().cut_at(min_p_least_z(settings_));
    const bool holds =
        kManyResults && likely <= kept.cut && sum_temperature() == filter().temperature;
    return {max(kept.cut, likely), holds ? kept.sum : WeightAndCount{}, holds ? kept.ties : 0};
  }

  // InfiniCore's rule draws the token at which the running weight reaches this share of what `cut`
  // keeps. Its top-p is a share of the whole row.
  JAX_SAMPLE_INLINE double random_share(SortKey cut) {
    double share = min(settings_.top_p, 1.0f);
    if (share < 1 && cut != filter().finite_cut()) {
      const NestedSums row = row_.nested_sums(filter().finite_cut(), cut, filter());
      share = min(share * (double(row.outer) / double(row.inner.weight)), 1.0);
    }
    return share * settings_.random_val;
  }

  // A Gumbel draw needs no exact nucleus. It draws from a few tokens too many, and if the winner is
  // kept, it is also the winner among the kept ones. If it is not kept, neither is any token after
  // it, so the draw is repeated among the tokens before it.
  JAX_SAMPLE_INLINE int32_t draw_until_kept(SortKey cut, SortKey top_k_cut, SortKey sure) {
    state_.write([&](auto& state) {
      state.kept.cut = cut, state.top_k_cut = top_k_cut, state.surely_kept = sure;
    });
    while (true) {
      const int32_t token = row_.draw(state_->kept.cut, draw());
      if (state_->kept.cut >= state_->surely_kept) return token;
      const SortKey winner = Order<Value>::sort_key(row_.at(token), token);
      if (winner >= state_->surely_kept) return token;
      state_.write([&](auto& state) { state.kept.cut = winner; });
      // Where the kept tokens have been counted, the rest of the row need not be weighed.
      const auto is_counted = [&] { return kManyResults && state_->kept.ties; };
      const NestedSums sums = row_.nested_sums(
          is_counted() ? Order<Value>::kNothing : state_->top_k_cut, winner + 1, filter());
      if (is_counted() ? sums.inner.count < state_->kept.sum.count
                       : sums.inner.weight < share_of(settings_.top_p, sums.outer))
        return token;
      state_.write([&](auto& state) { ++state.kept.cut; });
    }
  }

  const Problem& problem_;
  const uint32_t number_;
  Row& row_;
  const Settings& settings_;
  decltype(row_.state()) state_;
};

}  // namespace jax_sample
