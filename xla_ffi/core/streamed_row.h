// Selection and drawing without a sort, in passes over a row that stays where it is.
//
// The passes themselves belong to the hardware: see cpu/passes.h and cuda/fused/passes.cuh.
#pragma once

#include <utility>

#include "core/shelf.h"

namespace jax_sample {

// What the first pass over a row found.
template <class Value>
struct FirstPass {
  Value max;            // NaN if any logit is
  int32_t winner = -1;  // of the draw, if the row has no filter and that pass could settle it
};

// What a cheap look at a row tells of top-p's cut.
template <class Value>
struct Bracket {
  Window<Value> window;  // holds the cut
  RankOf<Value> sure;    // tokens of this rank or more are kept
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
  using Rank = RankOf<Value>;
  using Sorted = decltype(std::declval<Passes&>().sorted(0, 0.0f));
  static constexpr bool kSorted = false;

  JAX_SAMPLE_INLINE StreamedRow(Passes& passes, FirstPass<Value> first)
      : passes_(passes), max_(first.max), winner_(first.winner) {}

  JAX_SAMPLE_INLINE uint32_t lane() const { return passes_.lane(); }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return passes_.lanes(); }
  JAX_SAMPLE_INLINE Value at(int32_t token) const { return passes_.at(token); }

  JAX_SAMPLE_INLINE typename Passes::Shelf& shelf() { return shelf_; }
  JAX_SAMPLE_INLINE Value maximum() const { return max_; }
  JAX_SAMPLE_INLINE Rank first() { return passes_.first(max_); }

  // Calls then(head, cut) with top-k's cut and the cheapest view of the tokens that it keeps: the
  // sorted short list if that holds them all. `top_k` is 0 when it is off. With
  // `last_use`, nothing follows but lane 0's result, so threads that the list does not need may
  // end.
  template <class Then>
  JAX_SAMPLE_INLINE auto with_top_k(int32_t top_k, const Scale<Value>& scale, bool last_use,
                                    Then then) {
    Rank cut = scale.finite_cut();
    if (top_k) {
      const Rank bound = passes_.bound_for_count(max_, top_k);
      const Found found = isolate({greater(bound, cut), top()}, {scale, true}, top_k, last_use);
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
  JAX_SAMPLE_INLINE Tallies tallies(Rank outer, Rank inner, const Scale<Value>& scale) {
    const Rank whole_row = Order<Value>::at_least(Order<Value>::kLowestFinite);
    const bool remembered = outer == whole_row && scale.temperature == shelf_->whole.temperature;
    outer = remembered ? inner : lesser(outer, inner);
    const Tallies found = outer <= top() ? passes_.tallies(outer, inner, scale) : Tallies{};
    if (outer == whole_row)
      shelf_.write([&](auto& on) { on.whole = {found.outer, scale.temperature}; });
    return {remembered ? shelf_->whole.weight : found.outer, found.inner};
  }

  // Brackets the token at which the running weight of the tokens before `cut` reaches `share`.
  JAX_SAMPLE_INLINE Bracket<Value> bracket(Rank cut, float share, const Scale<Value>& scale) {
    if constexpr (!Order<Value>::kWide) {
      const bool tame = max_ < kInfinity && is_tame(scale.temperature);
      if (cut == scale.finite_cut() && share < 1 && tame) return passes_.bracket(share, scale);
    }
    return {{cut, top()}, top()};
  }

  // The fewest first tokens that hold `share` of the weight that `cut` keeps.
  JAX_SAMPLE_INLINE Prefix<Value> prefix_holding(double share, Rank cut,
                                                 const Scale<Value>& scale) {
    return prefix_holding(share, cut, scale, bracket(cut, float(share), scale).window);
  }

  // The same, given a window that holds the last of them.
  JAX_SAMPLE_INLINE Prefix<Value> prefix_holding(double share, Rank cut, const Scale<Value>& scale,
                                                 Window<Value> window) {
    const Tallies kept = tallies(cut, window.highest + 1, scale);
    shelf_.write([&](auto& on) { on.ahead = kept.inner; });
    const Weight bar = share_of(share, kept.outer) - kept.inner.weight;
    const Found found = isolate(window, {scale, false}, bar);
    const Prefix<Value> listed =
        passes_.sorted(found.count, scale.temperature).prefix_reaching(bar - found.before);
    return {listed.cut, found.narrowed ? Tally{} : shelf_->ahead + listed.tally};
  }

  // Draws from the tokens that the shelf has as kept.
  JAX_SAMPLE_INLINE int32_t draw(const Draw& draw) {
    if (winner_ >= 0) return winner_;
    // The few heaviest tokens go first. Their best score puts most of the others out of reach.
    constexpr float kHeavyZ = -5, kDeepZ = -12;
    const Rank cut = shelf_->kept.cut;
    const bool deep = cut < draw.scale.cut_at(kDeepZ) && passes_.pruning_pays();
    const Window<float> first = {deep ? draw.scale.cut_at(kHeavyZ) : cut, top()};
    shelf_.write([&](auto& on) { on.draw = draw, on.round = first; });
    Entry best = Draw::opening();
    while (true) {
      best = passes_.contest(shelf_->round, shelf_->draw, best);
      const Rank done = shelf_->round.lowest;
      if (done == shelf_->kept.cut) return Order<float>::index(best);
      const Rank reach = greater(shelf_->kept.cut, shelf_->draw.reach(Draw::score(best)));
      if (reach >= done) return Order<float>::index(best);
      shelf_.write([&](auto& on) { on.round = {reach, done - 1}; });
    }
  }

  // Calls emit(position, rank) once for each of the first `count` tokens, a list's worth at a time.
  template <class Emit>
  JAX_SAMPLE_INLINE void list_first(int32_t count, const Scale<Value>& scale, Emit emit) {
    int32_t done = 0, ready = listed_;
    Window<Value> window = {0, top()};
    while (true) {
      if (ready) {
        Sorted list = passes_.sorted(ready, scale.temperature);
        ready = lesser(ready, count - done);
        if (passes_.writes_lists()) {
          list.list_first(ready, [&](int32_t at, Rank rank) { emit(done + at, rank); });
        }
        done += ready;
        if (done == count) return;
        window = {0, list.nth(ready) - 1};
      }
      const int32_t wanted = lesser<int32_t>(count - done, passes_.list_capacity());
      if (window.lowest == 0) {
        window.lowest = passes_.bound_for_count(max_, done + wanted);
      }
      const Found found = isolate(window, {scale, true}, wanted);
      ready = found.before == 0 ? found.count : 0;
      // If the list holds only the last of those wanted, its cut makes a window that fits.
      window.lowest = passes_.sorted(found.count, scale.temperature).nth(wanted - found.before);
    }
  }

 private:
  struct Found {
    int32_t count;  // tokens in the list
    Weight before;  // the measure of the window's tokens that rank before them
    bool narrowed;  // whether the list may lack some of the window's tokens
  };

  JAX_SAMPLE_INLINE Rank top() const { return Order<Value>::at_most(max_); }

  // Radix selection: narrows `window` around the token at which `measure` reaches `target` until
  // its tokens fit the list, and sorts them. Ranks are distinct, so ties narrow like all else.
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
      const int shift = greater(bit_width(window.highest - window.lowest) - passes_.bin_bits(), 0);
      const FoundBin bin = passes_.find_bin(window, shift, measure, target - before);
      before += bin.before;
      window.highest -= Rank(bin.number) << shift;
      window.lowest =
          window.highest - lesser(window.highest - window.lowest, (Rank(1) << shift) - 1);
    }
  }

  Passes& passes_;
  const Value max_;
  const int32_t winner_;
  typename Passes::Shelf shelf_;
  int32_t listed_ = 0;  // how many of the row's first tokens the list holds
};

}  // namespace jax_sample
