// Selection and drawing on tokens that are already in order: a whole row after CUB's sort, or the
// short list that a StreamedRow has gathered.
#pragma once

#include "core/draw.h"

namespace jax_sample {

// A cut, and the sums over what it keeps. A weight or a count of 0 means that it is not known.
template <class Value>
struct Prefix {
  SortKeyOf<Value> cut;
  WeightAndCount sum;
  // If this is not 0, the cut lets through all the tokens of its value, and only the first so many
  // of them are kept.
  uint32_t ties;
};

// `List` has `size`, sort_key(position), and cumulative(position), which is the running weight at
// the temperature given here. `Group` is the threads that share the work. It has lane(), lanes(),
// count(flag) and reduce<Op>(value).
template <class ValueType, class List, class Group>
class SortedRow {
 public:
  using Value = ValueType;
  using SortKey = SortKeyOf<Value>;
  static constexpr bool kSorted = true;

  JAX_SAMPLE_INLINE SortedRow(List list, Group& group, float temperature)
      : list_(list), group_(group), temperature_(temperature) {}

  JAX_SAMPLE_INLINE int32_t size() const { return list_.size; }

  // The key of token number `count`, counted from 1, or of the last if there are fewer.
  JAX_SAMPLE_INLINE SortKey nth(uint64_t count) const {
    return list_.sort_key(int32_t(min<uint64_t>(count, list_.size)) - 1);
  }

  // The tokens up to the first whose running weight reaches `threshold`.
  JAX_SAMPLE_INLINE Prefix<Value> prefix_reaching(Weight threshold) {
    const int32_t last =
        min(count_while([&](int32_t at) { return list_.cumulative(at) < threshold; }), size() - 1);
    return {list_.sort_key(last), {list_.cumulative(last), uint64_t(last) + 1}};
  }

  // The same, for a threshold that is `share` of the weight that `cut` keeps.
  JAX_SAMPLE_INLINE Prefix<Value> prefix_holding(double share, SortKey cut,
                                                 const Scale<Value>& scale) {
    return prefix_reaching(share_of(share, sum(cut, scale).weight));
  }

  JAX_SAMPLE_INLINE int32_t count_kept(SortKey cut) {
    return count_while([&](int32_t at) { return list_.sort_key(at) >= cut; });
  }

  JAX_SAMPLE_INLINE WeightAndCount sum(SortKey cut, const Scale<Value>& scale) {
    const int32_t count = count_kept(cut);
    if (scale.temperature == temperature_) return {list_.cumulative(count - 1), uint64_t(count)};
    Weight weight = 0;
    for (int64_t at = group_.lane(); at < count; at += group_.lanes()) {
      weight += scale.weight(Order<Value>::value(list_.sort_key(at)));
    }
    return {group_.template reduce<Sum>(weight), uint64_t(count)};
  }

  // Calls visit(key) for this thread's share of the tokens that `cut` keeps.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_kept(SortKey cut, Visit visit) const {
    for (int64_t at = group_.lane(); at < list_.size; at += group_.lanes()) {
      const SortKey key = list_.sort_key(at);
      if (key < cut) break;
      visit(key);
    }
  }

  JAX_SAMPLE_INLINE int32_t draw(SortKey cut, const Draw& draw) {
    Candidate best = Draw::worst();
    for_each_kept(cut, [&](SortKey key) {
      best = draw.consider(best, Order<float>::value(key), Order<float>::index(key));
    });
    return Order<float>::index(group_.template reduce<Max>(best));
  }

  // Calls emit(position, key) once for each of the first `count` tokens.
  template <class Emit>
  JAX_SAMPLE_INLINE void list_first(int32_t count, Emit emit) {
    for (int64_t at = group_.lane(); at < count; at += group_.lanes()) emit(at, list_.sort_key(at));
  }

 private:
  // The length of the prefix on which `holds` is true: a search with one probe a thread.
  template <class Predicate>
  JAX_SAMPLE_INLINE int32_t count_while(Predicate holds) {
    uint32_t begin = 0, end = list_.size;
    while (begin < end) {
      const uint32_t span = end - begin, lanes = group_.lanes();
      const uint32_t step = span <= lanes ? 1 : span / (lanes + 1) + 1;
      const uint32_t probe = begin + (group_.lane() + 1) * step - 1;
      const uint32_t passed = group_.count(probe < end && holds(probe));
      begin += passed * step;
      if (passed < lanes) end = min(end, begin + step - 1);
    }
    return begin;
  }

  List list_;
  Group& group_;
  float temperature_;
};

// A sorted list in fast memory.
template <class Value>
struct ShortList {
  const SortKeyOf<Value>* keys;
  const Weight* running_weights;
  int32_t size;

  JAX_SAMPLE_INLINE SortKeyOf<Value> sort_key(int32_t at) const { return keys[at]; }
  JAX_SAMPLE_INLINE Weight cumulative(int32_t at) const { return running_weights[at]; }
};

}  // namespace jax_sample
