// The passes that StreamedRow asks for, on one thread. All working memory is in this object, on the
// stack, and does not grow with the vocabulary.
#pragma once

#include "core/streamed_row.h"
#include "cpu/tiles.h"

namespace jax_sample::cpu {

struct OneThread {
  uint32_t lane() const { return 0; }
  uint32_t lanes() const { return 1; }
  uint32_t count(bool flag) const { return flag; }

  template <class Op, class T>
  T reduce(T value) const {
    return value;
  }
};

template <class Logit>
class Passes : public OneThread {
 public:
  using Value = ValueOf<Logit>;
  using Rank = RankOf<Value>;
  using Shelf = PlainShelf<Value>;

  Passes(Logits<Logit> logits, const TypedLoops<Logit>& loops)
      : logits_(logits), loops_(loops), tiles_(logits, loops) {}

  uint32_t list_capacity() const { return kListCapacity; }
  int bin_bits() const { return kBinBits; }
  bool writes_lists() const { return true; }
  bool pruning_pays() const { return logits_.size > kTile; }

  Value at(int32_t token) const { return logits_.at(token); }
  Value maximum() { return tiles_.maximum(); }

  // A cut that keeps at least `count` tokens. Where ties would flood the list, it is also by index.
  Rank bound_for_count(Value, int32_t count) {
    const Value bound = tiles_.bound_for_count(count);
    const bool flooded = tiles_.groups_reaching(bound) > 4 * int64_t(count);
    return Order<Value>::rank(bound, flooded ? nth_reaching(bound, count) : kLastIndex);
  }

  Rank first(Value max) { return Order<Value>::rank(max, nth_reaching(max, 1)); }

  Gathered<Value> gather(Window<Value> window) {
    Gathered<Value> found = {0, {window.highest, window.lowest}};
    for_each_in(window, [&](Value, Rank rank) {
      if (found.count < list_capacity()) list_[found.count] = rank;
      ++found.count;
      found.extent = {std::min(found.extent.lowest, rank), std::max(found.extent.highest, rank)};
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
    for_each_in(window, [&](Value logit, Rank rank) {
      bins[uint32_t((window.highest - rank) >> shift)] += measure.of(logit);
    });
    FoundBin bin = {0, 0};
    while (bin.number < last && bin.before + bins[bin.number] < target)
      bin.before += bins[bin.number++];
    return bin;
  }

  Tallies tallies(Rank outer, Rank inner, const Scale<Value>& scale) {
    const Tally all = tally(outer, scale);
    if (inner > Order<Value>::at_most(scale.max)) return {all.weight};
    return {all.weight, inner == outer ? all : tally(inner, scale)};
  }

  // Tokens that weigh under (1 - share) / V of the maximum cannot make up the rest of the row.
  Bracket<float> bracket(float share, const Scale<float>& scale) const {
    const float least = (0.99f * (1 - share) - 1e-7f) / logits_.size - 1 / scale.unit;
    const Rank top = Order<float>::at_most(scale.max);
    return {{least > 0 ? scale.cut_at(accurate_log(least)) : scale.finite_cut(), top}, top};
  }

  Entry contest(Window<float> window, const Draw& draw, Entry best) {
    collect_tiles(window.lowest, [&](const Logit* tile, int32_t start, int32_t, int32_t count) {
      if (count) count = loops_.screen(tile, start, offsets_, count, draw, Draw::score(best));
      for (int32_t at = 0; at < count; ++at) {
        const float logit = widen(tile[offsets_[at]]);
        const int32_t token = start + offsets_[at];
        if (window.contains(Order<float>::rank(logit, token)))
          best = draw.enter(best, logit, token);
      }
    });
    return best;
  }

 private:
  static constexpr int kListCapacity = 2048, kBinBits = 11;
  // Weighing one token costs about as much as weighing this many in a vector loop.
  static constexpr int kVectorAdvantage = 8;

  Tally tally(Rank cut, const Scale<Value>& scale) {
    Tally total = {};
    if constexpr (!Order<Value>::kWide) {
      if (cut == Order<float>::at_least(-FLT_MAX)) {
        tiles_.for_each([&](const Logit* tile, int32_t, int32_t size) {
          total = total + loops_.tally(tile, size, -FLT_MAX, size, scale);
        });
        return total;
      }
    }
    collect_tiles(cut, [&](const Logit* tile, int32_t start, int32_t size, int32_t count) {
      if constexpr (!Order<Value>::kWide) {
        if (count * kVectorAdvantage > size) {
          const int64_t last = std::max<int64_t>(int64_t(kLastIndex) - uint32_t(cut) - start, -1);
          total = total + loops_.tally(tile, size, Order<float>::value(cut), last, scale);
          return;
        }
      }
      visit_collected(tile, start, count, {cut, Order<Value>::at_most(scale.max)},
                      [&](Value logit, Rank) { total = total + Tally{scale.weight(logit), 1}; });
    });
    return total;
  }

  // The index of token number `count`, in index order, among those that reach `value`.
  int32_t nth_reaching(Value value, int32_t count) {
    int32_t index = kLastIndex;
    const auto floor = Tiles<Logit>::floor_of(value);
    tiles_.for_each([&](const Logit* tile, int32_t start, int32_t size) {
      const int32_t found = count ? loops_.collect(tile, size, floor, offsets_) : 0;
      for (int32_t at = 0; at < found && count; ++at) {
        if (widen(tile[offsets_[at]]) >= value && --count == 0) index = start + offsets_[at];
      }
    });
    return index;
  }

  // Calls visit(tile, first token, padded size, count), with `count` offsets collected: those of
  // the tokens that `cut` keeps, and a few more.
  template <class Visit>
  void collect_tiles(Rank cut, Visit visit) {
    const auto with_ties = Tiles<Logit>::floor_of(Order<Value>::value(cut));
    const auto past_ties = Tiles<Logit>::floor_above(cut >> 32);
    tiles_.for_each([&](const Logit* tile, int32_t start, int32_t size) {
      const auto floor = start > Order<Value>::index(cut) ? past_ties : with_ties;
      visit(tile, start, size, loops_.collect(tile, size, floor, offsets_));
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
      const Rank rank = Order<Value>::rank(logit, start + offsets_[at]);
      if (window.contains(rank)) visit(logit, rank);
    }
  }

  const Logits<Logit> logits_;
  const TypedLoops<Logit>& loops_;
  Tiles<Logit> tiles_;
  uint16_t offsets_[kTile + kSpare];
  Rank list_[kListCapacity];
  Weight running_weights_[kListCapacity];
};

}  // namespace jax_sample::cpu
