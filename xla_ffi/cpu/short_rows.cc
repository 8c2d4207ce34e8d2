#include "cpu/short_rows.h"

#include <algorithm>

#include "core/rule.h"
#include "core/sorted_row.h"
#include "cpu/group_rows.h"
#include "cpu/one_thread.h"

namespace jax_sample::cpu {
namespace {

// The Rule's view of one row of a group that the vector loops have been through.
class GroupRow : public OneThread {
 public:
  using Value = float;
  using SortKey = SortKeyOf<float>;
  static constexpr bool kSelects = false;

  GroupRow(const RowGroup& group, int32_t row) : group_(group), row_(row) {}

  float at(int32_t token) const { return group_.logits[token][row_]; }
  PlainRowState<float>& state() { return state_; }
  float maximum() const { return group_.maximum[row_]; }
  SortKey first() const { return best_under(Order<float>::kNothing); }

  SoftmaxSums softmax_sums(const Scale<float>& scale, SoftmaxExtras extras) const {
    SoftmaxSums sums = {group_.total[row_], group_.surprisal[row_]};
    for (int32_t token = 0; extras.count && token < group_.vocab; ++token)
      sums.count += key_of(token) >= scale.finite_cut();
    return sums;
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

  // This route takes a cdf draw only with no filter, so every token keeps its weight.
  int32_t invert_cdf(const Cdf&, uint64_t u) const {
    Weight running[RowGroup::kMostVocab], total = 0;
    for (int32_t token = 0; token < group_.vocab; ++token)
      running[token] = total += round_weight(group_.weights[token][row_]);
    const Weight target = uint128_t(u) * total >> 64;
    return std::count_if(running, running + group_.vocab,
                         [&](Weight sum) { return sum <= target; });
  }

  template <class Emit>
  void list_first(int32_t count, ListOrder, const Scale<float>&, Emit emit) const {
    SortKey last = Order<float>::kNothing;
    for (int32_t position = 0; position < count; ++position)
      emit(position, last = best_under(last));
  }

 protected:
  SortKey key_of(int32_t token) const { return Order<float>::sort_key(at(token), token); }

  SortKey best_under(SortKey limit) const {
    SortKey best = 0;
    for (int32_t token = 0; token < group_.vocab; ++token)
      best = max(best, key_of(token) < limit ? key_of(token) : 0);
    return best;
  }

  const RowGroup& group_;
  const int32_t row_;
  PlainRowState<float> state_;
};

// The same row in order, for a draw under top-k or top-p.
class SortedGroupRow : public GroupRow {
 public:
  // Ranking compares every pair of tokens, which pays only up to this many.
  static constexpr int32_t kMostVocab = 32;
  static constexpr bool kSelects = true;

  using GroupRow::GroupRow;

  template <class Then>
  int32_t with_top_k(int32_t top_k, const Scale<float>& scale, bool /*last_use*/, Then then) {
    const int32_t vocab = group_.vocab;
    SortKey unsorted[kMostVocab], keys[kMostVocab];
    for (int32_t token = 0; token < vocab; ++token) unsorted[token] = key_of(token);
    // A token's place is the number of tokens before it. Unlike a sort, this has no branch that the
    // CPU could mispredict.
    for (int32_t token = 0; token < vocab; ++token) {
      int32_t place = 0;
      for (int32_t other = 0; other < vocab; ++other) place += unsorted[other] > unsorted[token];
      keys[place] = unsorted[token];
    }
    Weight running[kMostVocab], total = 0;
    for (int32_t at = 0; at < vocab; ++at)
      running[at] = total += scale.weight(Order<float>::value(keys[at]));
    Head head = {{{keys, running, vocab}, *this, scale.temperature}, *this};
    return then(head, max(scale.finite_cut(), top_k ? head.nth(top_k) : 0));
  }

 private:
  struct Head : SortedRow<float, ShortList<float>, OneThread> {
    const GroupRow& row;

    int32_t draw(SortKey cut, const Draw& draw) const { return row.draw(cut, draw); }
  };
};

template <Task kTask, class Row = GroupRow, bool kTokenOnly = kTask == Task::kSample>
[[gnu::flatten]] void solve_group(const Problem& p, GroupRows rows, const Loops& loops) {
  constexpr bool kGumbel = kTask != Task::kCdfOrScore, kSums = !kTokenOnly;
  RowGroup group;
  rows.load_logits(p, group);
  Settings settings[RowGroup::kRows];
  for (int32_t row = 0; row < RowGroup::kRows; ++row) {
    const Settings& own = settings[row] = p.settings_of(rows.number_of(row));
    if (kSums) group.softmax_scales.set(row, logprob_temperature(p, own));
    if (p.key) group.draw_scales.set(row, draw_temperature(own));
    if (kGumbel) {
      const Noise noise = p.noise_of(rows.number_of(row), own);
      group.key0[row] = noise.key0, group.key1[row] = noise.key1;
      group.upper_counter[row] = noise.first_counter >> 32;
      group.lower_counter[row] = uint32_t(noise.first_counter);
    }
  }

  loops.find_maxima(group);
  if (kSums) loops.sum_rows(group, p.vocab.weight_unit, bool(p.entropy));
  if (!kGumbel && p.key) loops.weigh_rows(group, p.vocab.weight_unit);
  if (kGumbel) loops.draw_rows(group, p.noise_of(rows.first, settings[0]));
  for (int32_t row = 0; row < rows.count; ++row) {
    Row view(group, row);
    Rule<kTask, Row>::template apply<kTokenOnly>(p, rows.first + row, view, settings[row]);
  }
}

bool selects(const Problem& p) { return p.top_k || p.top_p; }

}  // namespace

bool short_rows_accept(const Problem& p) {
  const bool known =
      p.task != Task::kRandomSample &&
      has_only(p, p.logits, p.bitmask, p.key, p.noise_place, p.temperature, p.top_k, p.top_p,
               p.min_p, p.scored_tokens, p.token, p.logprob, p.num_kept, p.row_max, p.log_total,
               p.entropy, p.scored_logprobs, p.top_tokens, p.top_logprobs);
  // The group's sums are over whole rows, and a Gumbel draw comes with no list.
  const bool simple = p.task == Task::kCdfOrScore ? !p.min_p
                                                  : p.noise.mode == NoiseMode::kLow && !p.top_n() &&
                                                        (p.task == Task::kSample || !p.min_p);
  // Lists go token by token, which pays only on the very shortest rows.
  const int32_t most_vocab = p.top_n() ? 16 : RowGroup::kMostVocab;
  const bool sortable = p.task == Task::kSample && p.vocab.size <= SortedGroupRow::kMostVocab;
  return known && simple && (sortable || !selects(p)) && p.vocab.size <= most_vocab &&
         GroupRows::are_enough(p);
}

void solve_short_rows(const Problem& p, const Loops& loops, const ThreadPool& pool) {
  const auto solve = selects(p)                    ? solve_group<Task::kSample, SortedGroupRow>
                     : p.task == Task::kSample     ? solve_group<Task::kSample>
                     : p.task == Task::kLogprobs   ? solve_group<Task::kLogprobs>
                     : has_results_beyond_token(p) ? solve_group<Task::kCdfOrScore>
                                                   : solve_group<Task::kCdfOrScore, GroupRow, true>;
  GroupRows::for_each(p, pool, [&](GroupRows rows) { solve(p, rows, loops); });
}

}  // namespace jax_sample::cpu
