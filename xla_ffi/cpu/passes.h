// The passes that StreamedRow asks for, on one thread. All working memory is in this object, on the
// stack, and does not grow with the vocabulary.
#pragma once

#include "core/streamed_row.h"
#include "cpu/one_thread.h"
#include "cpu/tiles.h"

namespace jax_sample::cpu {

template <class Source>
class Passes : public OneThread {
 public:
  using Logit = typename Tiles<Source>::Logit;
  using Value = typename Source::Value;
  using SortKey = SortKeyOf<Value>;
  using StateStorage = PlainRowState<Value>;

  Passes(Source logits, const Loops& loops)
      : logits_(logits), loops_(loops), tiles_(logits, loops) {}

  uint32_t list_capacity() const { return kListCapacity; }
  int bin_bits() const { return kBinBits; }
  bool writes_lists() const { return true; }
  bool pruning_pays() const { return logits_.size > kTile; }

  Value at(int32_t token) const { return logits_.at(token); }

  // The first pass. `will_count` says whether bound_for_count may follow.
  Value maximum(bool will_count) {
    return will_count ? tiles_.maximum_of_groups() : tiles_.maximum();
  }

  // A cut that keeps at least `count` tokens. Where ties would flood the list, it is also by index.
  SortKey bound_for_count(Value, int32_t count) {
    const Value bound = tiles_.bound_for_count(count);
    const bool flooded = tiles_.groups_reaching(bound) > 4 * int64_t(count);
    return Order<Value>::sort_key(bound, flooded ? nth_reaching(bound, count) : kLastIndex);
  }

  Window<Value> window_for_count(Value maximum, int32_t count) {
    return {bound_for_count(maximum, count), Order<Value>::at_most(maximum)};
  }

  template <class Emit>
  int32_t list(Window<Value> window, int32_t position, Emit emit) {
    int32_t count = 0;
    for_each_in(window, [&](Value, SortKey key) { emit(position + count++, key); });
    return count;
  }

  SortKey first(Value maximum) { return Order<Value>::sort_key(maximum, nth_reaching(maximum, 1)); }

  Gathered<Value> gather(Window<Value> window) {
    Gathered<Value> found = {0, {window.highest, window.lowest}};
    for_each_in(window, [&](Value, SortKey key) {
      if (found.count < list_capacity()) list_[found.count] = key;
      ++found.count;
      found.extent = {std::min(found.extent.lowest, key), std::max(found.extent.highest, key)};
    });
    return found;
  }

  void sort(int32_t count, const Scale<Value>& scale, bool /*last_use*/) {
    std::sort(list_, list_ + count, std::greater<>());
    Weight running = 0;
    for (int32_t at = 0; at < count; ++at) {
      running_weights_[at] = running += scale.weight(Order<Value>::value(list_[at]));
    }
  }

  SortedRow<Value, ShortList<Value>, OneThread> sorted(int32_t count, float temperature) {
    return {{list_, running_weights_, count}, *this, temperature};
  }

  FoundBin find_bin(Window<Value> window, int shift, const Measure<Value>& measure, Weight target) {
    const uint32_t last = uint32_t((window.highest - window.lowest) >> shift);
    Weight bins[1 << kBinBits];
    std::fill_n(bins, last + 1, 0);
    for_each_in(window, [&](Value logit, SortKey key) {
      bins[uint32_t((window.highest - key) >> shift)] += measure.of(logit);
    });
    FoundBin bin = {0, 0};
    while (bin.number < last && bin.before + bins[bin.number] < target)
      bin.before += bins[bin.number++];
    return bin;
  }

  NestedSums nested_sums(SortKey outer, SortKey inner, const Scale<Value>& scale) {
    const SoftmaxSums all = sum(outer, scale, false);
    if (inner > Order<Value>::at_most(scale.maximum)) return {all.total};
    const SoftmaxSums kept = inner == outer ? all : sum(inner, scale, false);
    return {all.total, {kept.total, is_summed_whole(inner) ? count_kept(inner) : kept.count}};
  }

  SoftmaxSums softmax_sums(const Scale<float>& scale, SoftmaxExtras extras) {
    SoftmaxSums sums = sum(scale.finite_cut(), scale, extras.surprisal);
    if (extras.count) sums.count = count_kept(scale.finite_cut());
    return sums;
  }

  Weight surprisal(SortKey cut, const Scale<float>& scale) {
    return sum(cut, scale, true).surprisal;
  }

  // Finds the stretch of tiles that holds the token, then the tile, and then the token.
  int32_t invert_cdf(const Cdf& cdf, uint64_t u) {
    constexpr int kStretches = 1 << kBinBits;
    const int64_t stretch = (int64_t(logits_.size - 1) / kTile / kStretches + 1) * kTile;
    Weight weights[kStretches];
    std::fill_n(weights, (logits_.size - 1) / stretch + 1, 0);
    const SoftmaxSums all = sum(cdf.cut, cdf.scale, false, [&](int32_t start, Weight weight) {
      weights[start / stretch] += weight;
    });
    Weight target = uint128_t(u) * all.total >> 64;
    int64_t number = 0;
    for (; target >= weights[number]; ++number) target -= weights[number];

    int32_t token = -1;
    const auto search = [&](const Logit* tile, int32_t start, int32_t size) {
      if (token >= 0) return;
      const int32_t offset = loops_.find_weight(tile, size, Order<float>::value(cdf.cut),
                                                last_tie(cdf.cut, start), cdf.scale, target);
      if (offset >= 0) token = start + offset;
    };
    tiles_.for_each(search, number * stretch, (number + 1) * stretch);
    return token;
  }

  Bracket<float> bracket(float share, const Scale<float>& scale, bool sums_wanted) {
    // Tokens that weigh under (1 - share) / V of the maximum cannot make up the rest of the row.
    const float least = (0.99f * (1 - share) - 1e-7f) / logits_.size - 1 / scale.unit;
    const SortKey top = Order<float>::at_most(scale.maximum);
    const Window<float> window = {
        least > 0 ? scale.cut_at(accurate_log(least)) : scale.finite_cut(), top};
    return {sums_wanted && least > 0 ? bisect(window, share, scale) : window, top};
  }

  uint32_t count_kept(SortKey cut) {
    uint32_t count = 0;
    tiles_.for_each_reaching(
        Order<float>::value(cut), [&](const Logit* tile, int32_t start, int32_t size) {
          count += loops_.count(tile, size, Order<float>::value(cut), last_tie(cut, start));
        });
    return count;
  }

  // `draw` is a Draw, or a kind of one with a `consider` of its own.
  template <class AnyDraw>
  Candidate draw_in_window(Window<float> window, const AnyDraw& draw, Candidate best) {
    collect_tiles(window.lowest, [&](const Logit* tile, int32_t start, int32_t, int32_t count) {
      if (count)
        count = loops_.filter_by_noise(tile, start, offsets_, count, draw, Draw::score(best));
      for (int32_t at = 0; at < count; ++at) {
        const float logit = widen(tile[offsets_[at]]);
        const int32_t token = start + offsets_[at];
        if (window.contains(Order<float>::sort_key(logit, token)))
          best = draw.consider(best, logit, token);
      }
    });
    return best;
  }

 private:
  static constexpr int kListCapacity = 2048, kBinBits = 11;
  // Weighing one token costs about as much as weighing this many in a vector loop.
  static constexpr int kVectorAdvantage = 8;

  // The offset of the last tied token that `cut` keeps, in the tile that starts at this token.
  static int32_t last_tie(SortKey cut, int32_t start) {
    return std::max<int64_t>(int64_t(kLastIndex) - uint32_t(cut) - start, -1);
  }

  // Narrows a window that holds top-p's cut. The exact selection takes its tokens one by one, so
  // while they are many it is quicker to halve their range with a vector pass over the row.
  Window<float> bisect(Window<float> window, float share, const Scale<float>& scale) {
    constexpr int kMostHalvings = 8;
    const Weight threshold = share_of(share, sum(scale.finite_cut(), scale, false).total);
    int64_t through_window = count_kept(window.lowest), before_window = 0;
    for (int halving = 0; halving < kMostHalvings; ++halving) {
      if ((through_window - before_window) * kVectorAdvantage * 8 <= logits_.size) break;
      const SortKey middle = Order<float>::at_least(Order<float>::value(window.lowest) / 2 +
                                                    Order<float>::value(window.highest) / 2);
      if (!window.contains(middle) || middle == window.lowest) break;
      const SoftmaxSums kept = sum(middle, scale, false);
      if (kept.total >= threshold) {
        window.lowest = middle, through_window = kept.count;
      } else {
        window.highest = middle - 1, before_window = kept.count;
      }
    }
    return window;
  }

  // Whether `sum` takes the faster loop for this cut, which does not count the tokens.
  static bool is_summed_whole(SortKey cut) {
    return !Order<Value>::kWide && cut == Order<Value>::at_least(Order<Value>::kLowestFinite);
  }

  // The sums over what `cut` keeps.
  SoftmaxSums sum(SortKey cut, const Scale<Value>& scale, bool with_surprisal) {
    if (is_summed_whole(cut) && whole_row_temperature_ == scale.temperature && !with_surprisal)
      return whole_row_;
    return sum(cut, scale, with_surprisal, [](int32_t, Weight) {});
  }

  // This one also calls on_tile(first token, weight) for each tile.
  template <class OnTile>
  SoftmaxSums sum(SortKey cut, const Scale<Value>& scale, bool with_surprisal, OnTile on_tile) {
    SoftmaxSums all = {};
    const auto add = [&](int32_t start, SoftmaxSums tile) {
      all = all + tile, on_tile(start, tile.total);
    };
    if constexpr (!Order<Value>::kWide) {
      if (is_summed_whole(cut)) {
        tiles_.for_each([&](const Logit* tile, int32_t start, int32_t size) {
          add(start, loops_.sum_all(tile, size, scale, with_surprisal));
        });
        whole_row_temperature_ = scale.temperature;
        return whole_row_ = all;
      }
    }
    collect_tiles(cut, [&](const Logit* tile, int32_t start, int32_t size, int32_t count) {
      if constexpr (!Order<Value>::kWide) {
        if (count * kVectorAdvantage > size) {
          return add(start, loops_.sum(tile, size, Order<float>::value(cut), last_tie(cut, start),
                                       scale, with_surprisal));
        }
      }
      SoftmaxSums sums = {};
      visit_collected(tile, start, count, {cut, Order<Value>::at_most(scale.maximum)},
                      [&](Value logit, SortKey) {
                        sums = sums + SoftmaxSums{scale.weight(logit),
                                                  with_surprisal ? scale.surprisal(logit) : 0, 1};
                      });
      add(start, sums);
    });
    return all;
  }

  // The index of token number `count`, in index order, among those that reach `value`.
  int32_t nth_reaching(Value value, int32_t count) {
    int32_t index = kLastIndex;
    const auto threshold = Tiles<Source>::threshold_of(value);
    tiles_.for_each_reaching(value, [&](const Logit* tile, int32_t start, int32_t size) {
      const int32_t found = count ? loops_.collect(tile, size, threshold, offsets_) : 0;
      for (int32_t at = 0; at < found && count; ++at) {
        if (widen(tile[offsets_[at]]) >= value && --count == 0) index = start + offsets_[at];
      }
    });
    return index;
  }

  // Calls visit(tile, first token, padded size, count), with `count` offsets collected: those of
  // the tokens that `cut` keeps, and a few more.
  template <class Visit>
  void collect_tiles(SortKey cut, Visit visit) {
    const auto with_ties = Tiles<Source>::threshold_of(Order<Value>::value(cut));
    const auto past_ties = Tiles<Source>::threshold_above(cut >> 32);
    tiles_.for_each_reaching(
        Order<Value>::value(cut), [&](const Logit* tile, int32_t start, int32_t size) {
          const auto threshold = start > Order<Value>::index(cut) ? past_ties : with_ties;
          visit(tile, start, size, loops_.collect(tile, size, threshold, offsets_));
        });
  }

  template <class Visit>
  void for_each_in(Window<Value> window, Visit visit) {
    collect_tiles(window.lowest, [&](const Logit* tile, int32_t start, int32_t, int32_t count) {
      visit_collected(tile, start, count, window, visit);
    });
  }

  template <class Visit>
  void visit_collected(const Logit* tile, int32_t start, int32_t count, Window<Value> window,
                       Visit visit) {
    for (int32_t at = 0; at < count && offsets_[at] < logits_.size - start; ++at) {
      const Value logit = widen(tile[offsets_[at]]);
      const SortKey key = Order<Value>::sort_key(logit, start + offsets_[at]);
      if (window.contains(key)) visit(logit, key);
    }
  }

  const Source logits_;
  const TypedLoops<Logit>& loops_;
  Tiles<Source> tiles_;
  // Top-p and the log-probabilities often both need the sum over the whole row.
  SoftmaxSums whole_row_ = {};
  float whole_row_temperature_ = 0;
  uint16_t offsets_[kTile + kSpare];
  SortKey list_[kListCapacity];
  Weight running_weights_[kListCapacity];
};

}  // namespace jax_sample::cpu
