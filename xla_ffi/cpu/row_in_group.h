// The Rule's view of one row of a group that the vector loops have been through.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/row_state.h"
#include "core/sorted_row.h"
#include "cpu/one_thread.h"
#include "cpu/row_group.h"

namespace jax_sample::cpu {

class RowInGroup : public OneThread {
 public:
  using Value = float;
  using SortKey = SortKeyOf<float>;
  static constexpr bool kSelects = false;

  RowInGroup(const RowGroup& group, int32_t row) : group_(group), row_(row) {}

  float at(int32_t token) const { return group_.logits[token][row_]; }
  PlainRowState<float>& state() { return state_; }
  float maximum() const { return group_.maximum[row_]; }

  SortKey first() const {
    SortKey best = 0;
    for (int32_t token = 0; token < group_.vocab; ++token) best = max(best, key_of(token));
    return best;
  }

  uint32_t count_kept(SortKey cut) const {
    uint32_t count = 0;
    for (int32_t token = 0; token < group_.vocab; ++token) count += key_of(token) >= cut;
    return count;
  }

  SoftmaxSums softmax_sums(const Scale<float>& scale, SoftmaxExtras extras) const {
    return {group_.total[row_], group_.surprisal[row_],
            extras.count ? count_kept(scale.finite_cut()) : 0};
  }

  // The winner among all tokens is also the winner among the kept ones, if it is one of them.
  JAX_SAMPLE_INLINE int32_t draw(SortKey cut, const Draw& draw) const {
    const int32_t winner = group_.winner[row_];
    if (winner >= 0 && key_of(winner) >= cut && is_moderate(draw.scale.temperature)) return winner;
    Candidate best = Draw::worst();
    for (int32_t token = 0; token < group_.vocab; ++token) {
      if (key_of(token) >= cut) best = draw.consider(best, at(token), token);
    }
    return Order<float>::index(best);
  }

  int32_t invert_cdf(const Cdf& cdf, uint64_t u) const {
    Weight running[RowGroup::kMostVocab], total = 0;
    for (int32_t token = 0; token < group_.vocab; ++token) {
      const bool is_kept = cdf.keeps_all || key_of(token) >= cdf.cut;
      running[token] = total += is_kept * round_weight(group_.draw_weights[token][row_]);
    }
    const Weight target = uint128_t(u) * total >> 64;
    return std::count_if(running, running + group_.vocab,
                         [&](Weight sum) { return sum <= target; });
  }

  // This needs the group's ranks.
  template <class Emit>
  void list_first(int32_t count, ListOrder, const Scale<float>&, Emit emit) const {
    int32_t tokens[RowGroup::kMostVocab];
    for (int32_t token = 0; token < group_.vocab; ++token)
      tokens[group_.positions[token][row_]] = token;
    for (int32_t position = 0; position < count; ++position)
      emit(position, key_of(tokens[position]));
  }

 protected:
  SortKey key_of(int32_t token) const { return Order<float>::sort_key(at(token), token); }

  const RowGroup& group_;
  const int32_t row_;
  PlainRowState<float> state_;
};

// The same row for a call that selects or sums over a cut. It needs the group's ranks and its
// weights on the filters' scale.
class RankedRowInGroup : public RowInGroup {
 public:
  static constexpr bool kSelects = true;

  using RowInGroup::RowInGroup;

  template <class Then>
  int32_t with_top_k(int32_t top_k, const Scale<float>& scale, bool /*last_use*/, Then then) {
    SortKey keys[RowGroup::kMostVocab];
    Weight running[RowGroup::kMostVocab];
    int32_t finite = 0;
    for (int32_t token = 0; token < group_.vocab; ++token) {
      const int32_t position = group_.positions[token][row_];
      keys[position] = key_of(token);
      running[position] = round_weight(group_.filter_weights[token][row_]);
      finite += keys[position] >= scale.finite_cut();
    }
    std::partial_sum(running, running + finite, running);
    Head head = {{{keys, running, finite}, *this, scale.temperature}, *this};
    return then(head, top_k ? head.nth(top_k) : scale.finite_cut());
  }

  NestedSums nested_sums(SortKey outer, SortKey inner, const Scale<float>& scale) const {
    const bool is_weighed = scale.temperature == state_->filter.temperature;
    NestedSums sums = {};
    for (int32_t token = 0; token < group_.vocab; ++token) {
      const Weight weight =
          is_weighed ? round_weight(group_.filter_weights[token][row_]) : scale.weight(at(token));
      const uint64_t is_inner = key_of(token) >= inner;
      sums.outer += key_of(token) >= min(outer, inner) ? weight : 0;
      sums.inner = sums.inner + WeightAndCount{is_inner * weight, is_inner};
    }
    return sums;
  }

  Weight surprisal(SortKey cut, const Scale<float>& scale) const {
    Weight sum = 0;
    for (int32_t token = 0; token < group_.vocab; ++token)
      sum += key_of(token) >= cut ? scale.surprisal(at(token)) : 0;
    return sum;
  }

 private:
  struct Head : SortedRow<float, ShortList<float>, OneThread> {
    const RowInGroup& row;

    int32_t draw(SortKey cut, const Draw& draw) const { return row.draw(cut, draw); }
  };
};

}  // namespace jax_sample::cpu
