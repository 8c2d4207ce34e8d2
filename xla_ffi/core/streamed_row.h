// Selection and drawing without a sort, in passes over a row that stays where it is.
// The passes themselves belong to the hardware: see cpu/passes.h and cuda/cluster/passes.cuh. All
// of a row's threads call each method together, and get the same answer. A `Passes` has the types
// Value and StateStorage (see core/row_state.h), and these methods:
//
//   lane(), lanes()         This thread's number among the row's threads, and their count.
//   at(token)               One token's value.
//   list_capacity()         How many tokens the short list holds.
//   bin_bits()              log2 of the number of bins that find_bin has.
//   writes_lists()          Whether this thread's copy of the list is the one to write out.
//   pruning_pays()          Whether the row is long enough to be drawn from in two rounds.
//   first(maximum)          The key of the first token in the order.
//   bound_for_count(maximum, n)
//                           A cut that keeps at least n tokens, and preferably few more.
//   window_for_count(maximum, n)
//                           A window that holds token number n, for a large n.
//   list(window, position, emit)
//                           Calls emit(position, key) for the window's tokens, in any order, with
//                           positions from the given one on. Returns their number.
//   bracket(share, scale, sums_wanted)
//                           A Bracket of top-p's cut over the whole row. If that has sums,
//                           invert_cdf must take a Cdf with `ties`.
//   gather(window)          Copies the window's tokens to the list, as far as they fit.
//   sort(count, scale, last_use)
//                           Sorts the list, and makes its running weights.
//   sorted(count, temperature)
//                           A SortedRow over the sorted list.
//   find_bin(window, shift, measure, target)
//                           Cuts the window into bins of 2^shift keys, from the highest key down,
//                           and finds the one in which the running measure reaches the target.
//   nested_sums(outer, inner, scale)
//                           The sums over what each of two cuts keeps.
//   draw_in_window(window, draw, best)
//                           The better of `best` and the window's best candidate.
//   softmax_sums(scale, extras), surprisal(cut, scale), count_kept(cut), invert_cdf(cdf, u)
//                           As StreamedRow's below.
#pragma once

#include <utility>

#include "core/row_state.h"

namespace jax_sample {

// What the first pass over a row found.
template <class Value>
struct FirstPass {
  Value maximum;        // NaN if any logit is
  int32_t winner = -1;  // the token drawn, if the row has no filter and that pass could decide it
};

// What a cheap look at a row tells of top-p's cut.
template <class Value>
struct Bracket {
  Window<Value> window;   // holds the cut
  SortKeyOf<Value> sure;  // tokens with this key or more are kept
  // The sums over the tokens before the window, and over the kept ones within it. The second is 0
  // if they are not known, and otherwise all the window's tokens have one value.
  WeightAndCount before = {}, within = {};
};

// What `gather` found in a window. `extent` is set only if the tokens overflowed the list.
template <class Value>
struct Gathered {
  uint32_t count;
  Window<Value> extent;
};

// The bin in which a running measure reaches its target, or else the last that holds a token.
struct FoundBin {
  uint32_t number;
  Weight before;
};

template <class Passes>
class StreamedRow {
 public:
  using Value = typename Passes::Value;
  using SortKey = SortKeyOf<Value>;
  using Sorted = decltype(std::declval<Passes&>().sorted(0, 0.0f));
  static constexpr bool kSelects = true, kSorted = false;

  JAX_SAMPLE_INLINE StreamedRow(Passes& passes, FirstPass<Value> first)
      : passes_(passes), max_(first.maximum), winner_(first.winner) {}

  JAX_SAMPLE_INLINE uint32_t lane() const { return passes_.lane(); }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return passes_.lanes(); }
  JAX_SAMPLE_INLINE Value at(int32_t token) const { return passes_.at(token); }

  JAX_SAMPLE_INLINE typename Passes::StateStorage& state() { return state_; }
  JAX_SAMPLE_INLINE Value maximum() const { return max_; }
  JAX_SAMPLE_INLINE SortKey first() { return passes_.first(max_); }

  // Calls then(head, cut) with top-k's cut and the cheapest view of the tokens that it keeps: the
  // sorted short list if that holds them all, or else this row. `top_k` is 0 when it is off.
  // `last_use` promises that nothing follows but lane 0's result, so that the threads which the
  // list does not need may end.
  template <class Then>
  JAX_SAMPLE_INLINE auto with_top_k(int32_t top_k, const Scale<Value>& scale, bool last_use,
                                    Then then) {
    SortKey cut = scale.finite_cut();
    if (top_k) {
      const SortKey bound = passes_.bound_for_count(max_, top_k);
      const Found found = isolate({max(bound, cut), top()}, {scale, true}, top_k, last_use);
      Sorted list = passes_.sorted(found.count, scale.temperature);
      cut = list.nth(top_k - found.before);
      if (found.before == 0) {
        listed_ = found.count;
        return then(list, cut);
      }
    }
    return then(*this, cut);
  }

  // Either cut may be Order::kNothing, if its figure is not wanted.
  JAX_SAMPLE_INLINE NestedSums nested_sums(SortKey outer, SortKey inner,
                                           const Scale<Value>& scale) {
    outer = min(outer, inner);
    return outer <= top() ? passes_.nested_sums(outer, inner, scale) : NestedSums{};
  }

  // The sums over the whole row.
  JAX_SAMPLE_INLINE SoftmaxSums softmax_sums(const Scale<Value>& scale, SoftmaxExtras extras) {
    return passes_.softmax_sums(scale, extras);
  }

  // SoftmaxSums::surprisal over what `cut` keeps.
  JAX_SAMPLE_INLINE Weight surprisal(SortKey cut, const Scale<Value>& scale) {
    return passes_.surprisal(cut, scale);
  }

  JAX_SAMPLE_INLINE uint32_t count_kept(SortKey cut) { return passes_.count_kept(cut); }

  // The cdf draw's token, for the uniform number u / 2^64.
  JAX_SAMPLE_INLINE int32_t invert_cdf(const Cdf& cdf, uint64_t u) {
    return passes_.invert_cdf(cdf, u);
  }

  // Brackets the token at which the running weight of the tokens before `cut` reaches `share`.
  JAX_SAMPLE_INLINE Bracket<Value> bracket(SortKey cut, float share, const Scale<Value>& scale,
                                           bool sums_wanted) {
    if constexpr (!Order<Value>::kWide) {
      const bool moderate = max_ < kInfinity && is_moderate(scale.temperature);
      if (cut == scale.finite_cut() && share < 1 && moderate)
        return passes_.bracket(share, scale, sums_wanted);
    }
    return {{cut, top()}, top()};
  }

  // The fewest first tokens that hold `share` of the weight that `cut` keeps, given a bracket of
  // the last of them.
  JAX_SAMPLE_INLINE Prefix<Value> prefix_holding(double share, SortKey cut,
                                                 const Scale<Value>& scale,
                                                 const Bracket<Value>& bracket) {
    WeightAndCount before = bracket.before;
    Weight threshold = bracket.within.weight;
    if (!threshold) {
      const NestedSums sums = nested_sums(cut, bracket.window.highest + 1, scale);
      before = sums.inner, threshold = share_of(share, sums.outer) - sums.inner.weight;
    }
    state_.write([&](auto& state) { state.before_bracket = before; });
    const Found found = isolate(bracket.window, {scale, false}, threshold);
    const Prefix<Value> listed =
        passes_.sorted(found.count, scale.temperature).prefix_reaching(threshold - found.before);
    const WeightAndCount sum = state_->before_bracket + listed.sum;
    // Narrowing the window weighs the tokens that it passes over, but does not count them.
    return {listed.cut, {sum.weight + found.before, found.narrowed ? 0 : sum.count}};
  }

  // Draws from the tokens that `cut` keeps.
  JAX_SAMPLE_INLINE int32_t draw(SortKey cut, const Draw& draw) {
    if (winner_ >= 0) return winner_;
    // The few heaviest tokens go first. Their best score puts most of the others out of reach.
    constexpr float kDeepZ = -12;
    const bool deep = cut < draw.scale.cut_at(kDeepZ) && passes_.pruning_pays();
    const Window<float> first = {deep ? draw.scale.cut_at(Draw::kHeavyZ) : cut, top()};
    state_.write(
        [&](auto& state) { state.draw = draw, state.draw_cut = cut, state.draw_window = first; });
    Candidate best = Draw::worst();
    while (true) {
      best = passes_.draw_in_window(state_->draw_window, state_->draw, best);
      const SortKey done = state_->draw_window.lowest;
      if (done == state_->draw_cut) return Order<float>::index(best);
      const SortKey reach = max(state_->draw_cut, state_->draw.reach(Draw::score(best)));
      if (reach >= done) return Order<float>::index(best);
      state_.write([&](auto& state) { state.draw_window = {reach, done - 1}; });
    }
  }

  // Calls emit(position, key) once for each of the first `count` tokens. In rank order that goes a
  // list's worth at a time. In any order it takes the same few passes for every count.
  template <class Emit>
  JAX_SAMPLE_INLINE void list_first(int32_t count, ListOrder order, const Scale<Value>& scale,
                                    Emit emit) {
    const bool at_once = order == ListOrder::kAny && listed_ < count;
    int32_t done = 0, ready = at_once ? 0 : listed_;
    Window<Value> window = {0, top()};
    if (at_once) {
      window = passes_.window_for_count(max_, count);
      if (window.highest < top()) done = passes_.list({window.highest + 1, top()}, 0, emit);
    }
    while (true) {
      if (ready) {
        Sorted list = passes_.sorted(ready, scale.temperature);
        ready = min(ready, count - done);
        if (passes_.writes_lists()) {
          list.list_first(ready, [&](int32_t at, SortKey key) { emit(done + at, key); });
        }
        done += ready;
        if (done == count) return;
        window = {0, list.nth(ready) - 1};
      }
      const int32_t wanted = min<int32_t>(count - done, at_once ? count : passes_.list_capacity());
      if (window.lowest == 0) {
        window.lowest = passes_.bound_for_count(max_, done + wanted);
      }
      const Found found = isolate(window, {scale, true}, wanted);
      ready = found.before == 0 ? found.count : 0;
      // If the list holds only the last of those wanted, its cut makes a window that fits.
      window.lowest = passes_.sorted(found.count, scale.temperature).nth(wanted - found.before);
      if (at_once && !ready) return void(passes_.list(window, done, emit));
    }
  }

 private:
  struct Found {
    int32_t count;  // tokens in the list
    Weight before;  // the measure of the window's tokens that rank before them
    bool narrowed;  // whether the list may lack some of the window's tokens
  };

  JAX_SAMPLE_INLINE SortKey top() const { return Order<Value>::at_most(max_); }

  // Radix selection: narrows `window` around the token at which `measure` reaches `target` until
  // its tokens fit the list, and sorts them. Keys are distinct, so ties narrow like all else.
  JAX_SAMPLE_INLINE Found isolate(Window<Value> window, const Measure<Value>& measure,
                                  Weight target, bool last_use = false) {
    Weight before = 0;
    for (bool narrowed = false;; narrowed = true) {
      const Gathered<Value> gathered = passes_.gather(window);
      if (gathered.count <= passes_.list_capacity()) {
        passes_.sort(gathered.count, measure.scale, last_use && before == 0);
        return {int32_t(gathered.count), before, narrowed};
      }
      window = gathered.extent;
      const int shift = max(bit_width(window.highest - window.lowest) - passes_.bin_bits(), 0);
      const FoundBin bin = passes_.find_bin(window, shift, measure, target - before);
      before += bin.before;
      window.highest -= SortKey(bin.number) << shift;
      window.lowest =
          window.highest - min(window.highest - window.lowest, (SortKey(1) << shift) - 1);
    }
  }

  Passes& passes_;
  const Value max_;
  const int32_t winner_;
  typename Passes::StateStorage state_;
  int32_t listed_ = 0;  // how many of the row's first tokens the list holds
};

}  // namespace jax_sample
