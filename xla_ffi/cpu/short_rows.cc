#include "cpu/short_rows.h"

#include "core/rule.h"
#include "cpu/group_rows.h"
#include "cpu/row_in_group.h"

namespace jax_sample::cpu {
namespace {

template <Task kTask, class Row, bool kTokenOnly = false>
[[gnu::flatten]] void solve_group(const Problem& p, GroupRows rows, const Loops& loops) {
  constexpr bool kGumbel = kServes<kTask, Task::kSample, Task::kLogprobs>;
  const bool sums = kTask != Task::kSample && (wants_softmax(p) || p.num_kept);
  RowGroup group;
  rows.load_logits(p, group);
  Settings settings[RowGroup::kRows];
  for (int32_t row = 0; row < RowGroup::kRows; ++row) {
    const Settings& own = settings[row] = p.settings_of(rows.number_of(row));
    if (sums) group.softmax_scales.set(row, logprob_temperature(p, own));
    if (Row::kSelects) group.filter_scales.set(row, filter_temperature(p, own));
    if (p.key) group.draw_scales.set(row, draw_temperature(own));
    if (kGumbel) {
      const Noise noise = p.noise_of(rows.number_of(row), own);
      group.key0[row] = noise.key0, group.key1[row] = noise.key1;
      group.upper_counter[row] = noise.first_counter >> 32;
      group.lower_counter[row] = uint32_t(noise.first_counter);
    }
  }

  const float unit = p.vocab.weight_unit;
  loops.find_maxima(group);
  if (sums) loops.sum_rows(group, unit, bool(p.entropy));
  if (Row::kSelects || p.top_n()) loops.rank_rows(group);
  if (Row::kSelects) loops.weigh_rows(group, group.filter_scales, unit, group.filter_weights);
  if (kGumbel) {
    loops.draw_rows(group, p.noise_of(rows.first, settings[0]));
  } else if (p.key) {
    loops.weigh_rows(group, group.draw_scales, unit, group.draw_weights);
  }
  for (int32_t row = 0; row < rows.count; ++row) {
    Row view(group, row);
    Rule<kTask, Row>::template apply<kTokenOnly>(p, rows.first + row, view, settings[row]);
  }
}

// Whether the Rule needs only what a RowInGroup has, which is the cheaper of the two views.
bool needs_no_selection(const Problem& p) {
  // The group's sums are over whole rows, and the Rule lists no tokens beside such a Gumbel draw.
  const bool simple = p.task == Task::kSample || (p.task == Task::kCdfOrScore && !p.min_p) ||
                      (p.task == Task::kLogprobs && !p.min_p && !p.top_n());
  return simple && has_only(p, p.logits, p.bitmask, p.key, p.noise_place, p.temperature, p.min_p,
                            p.scored_tokens, p.token, p.logprob, p.num_kept, p.row_max, p.log_total,
                            p.entropy, p.scored_logprobs, p.top_tokens, p.top_logprobs);
}

auto group_solver(const Problem& p) {
  if (!needs_no_selection(p)) {
    return with_task(
        p.task, [](auto task) { return solve_group<decltype(task)::value, RankedRowInGroup>; });
  }
  if (p.task == Task::kSample) return solve_group<Task::kSample, RowInGroup>;
  if (p.task == Task::kLogprobs) return solve_group<Task::kLogprobs, RowInGroup>;
  return has_results_beyond_token(p) ? solve_group<Task::kCdfOrScore, RowInGroup>
                                     : solve_group<Task::kCdfOrScore, RowInGroup, true>;
}

}  // namespace

bool short_rows_accept(const Problem& p) {
  return p.vocab.size <= RowGroup::kMostVocab && GroupRows::are_enough(p) &&
         p.type != LogitType::kFloat64 &&
         (!draws_by_gumbel(p.task) || p.noise.mode == NoiseMode::kLow) &&
         has_only(p, p.logits, p.bitmask, p.key, p.noise_place, p.temperature, p.top_k, p.top_p,
                  p.min_p, p.random_val, p.given_token, p.scored_tokens, p.token, p.logprob,
                  p.num_kept, p.row_max, p.cut_logit, p.cut_index, p.stored_cut, p.log_total,
                  p.entropy, p.scored_logprobs, p.scored_ranks, p.top_tokens, p.top_logprobs);
}

void solve_short_rows(const Problem& p, const Loops& loops, const ThreadPool& pool) {
  const auto solve = group_solver(p);
  GroupRows::for_each(p, pool, [&](GroupRows rows) { solve(p, rows, loops); });
}

}  // namespace jax_sample::cpu
