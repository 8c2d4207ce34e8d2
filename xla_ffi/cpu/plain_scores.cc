#include "cpu/plain_scores.h"

#include "core/settings.h"
#include "cpu/group_rows.h"
#include "cpu/tiles.h"

namespace jax_sample::cpu {
namespace {

constexpr int32_t kRows = RowGroup::kRows;

// Leaves each row's maximum and sums in the group.
template <class Source>
void sum_rows(const Problem& p, GroupRows rows, const float* temperatures, const Loops& loops,
              RowGroup& group) {
  if (p.vocab.size <= RowGroup::kMostVocab) {
    rows.load_logits(p, group);
    for (int32_t row = 0; row < kRows; ++row) group.softmax_scales.set(row, temperatures[row]);
    loops.find_maxima(group);
    return loops.sum_rows(group, p.vocab.weight_unit, bool(p.entropy));
  }
  using Logit = typename Tiles<Source>::Logit;
  const TypedLoops<Logit>& typed = loops;
  std::fill_n(group.total, kRows, 0);
  for (int32_t row = 0; row < rows.count; ++row) {
    Tiles<Source> tiles(p.logits_of<Source>(rows.first + row), loops);
    tiles.for_each([&](const Logit* tile, int32_t, int32_t size) {
      const float maximum = group.maximum[row] = typed.maximum(tile, size);
      const Scale<float> scale(maximum, temperatures[row], p.vocab.weight_unit);
      const SoftmaxSums sums = typed.sum_all(tile, size, scale, bool(p.entropy));
      group.total[row] = sums.total, group.surprisal[row] = sums.surprisal;
    });
  }
}

template <class Source>
void write_scores(const Problem& p, GroupRows rows, const float* temperatures,
                  const RowGroup& group) {
  const auto fill = [&](const auto& result, auto value_of) {
    for (int32_t row = 0; result && row < rows.count; ++row)
      result.data[rows.first + row] = value_of(row);
  };
  fill(p.token, [](int32_t) { return -1; });
  fill(p.row_max, [&](int32_t row) { return group.maximum[row] + 0.0f; });  // This turns -0 into 0.
  fill(p.log_total, [&](int32_t row) { return group.log_total[row]; });
  fill(p.entropy, [&](int32_t row) {
    return SoftmaxSums{group.total[row], group.surprisal[row]}.entropy(group.log_total[row]);
  });
  for (int32_t at = 0; at < p.scored_logprobs.width; ++at) {
    for (int32_t row = 0; row < rows.count; ++row) {
      const uint32_t number = rows.first + row;
      const Scale<float> scale(group.maximum[row], temperatures[row], p.vocab.weight_unit);
      const int32_t token = p.row_of(p.scored_tokens, number, p.scored_tokens.width)[at];
      const float logit = uint32_t(token) >= uint32_t(p.vocab.size) ? kNaN
                          : p.vocab.size <= RowGroup::kMostVocab
                              ? group.logits[token][row]
                              : p.logits_of<Source>(number).at(token);
      p.scored_logprobs.set(number, at,
                            logit == logit ? scale.z(logit) - group.log_total[row] : kNaN);
    }
  }
}

template <class Source>
[[gnu::flatten]] void score_group(const Problem& p, GroupRows rows, const Loops& loops) {
  const auto settings_of = [&](int32_t row) {
    Settings settings;
    if (p.temperature) settings.temperature = *p.row_of(p.temperature, rows.number_of(row), 1);
    return settings;
  };
  float temperatures[kRows];
  for (int32_t row = 0; row < kRows; ++row)
    temperatures[row] = logprob_temperature(p, settings_of(row));
  RowGroup group;
  sum_rows<Source>(p, rows, temperatures, loops, group);
  loops.log_totals(group, p.vocab.weight_unit);
  write_scores<Source>(p, rows, temperatures, group);
  // Invalid rows and undecided logarithms are rare. The general route overwrites their results.
  for (int32_t row = 0; row < rows.count; ++row) {
    if (!is_valid(settings_of(row), group.maximum[row]) || std::isnan(group.log_total[row]))
      solve_row(p, rows.first + row, loops);
  }
}

}  // namespace

bool plain_scores_accept(const Problem& p) {
  // A temperature of 0 is a filter too.
  const bool unfiltered = !p.temperature || p.kind != LogprobKind::kFiltered;
  return p.task == Task::kCdfOrScore && unfiltered && p.vocab.size <= kTile &&
         GroupRows::are_enough(p) &&
         has_only(p, p.logits, p.bitmask, p.temperature, p.scored_tokens, p.token, p.row_max,
                  p.log_total, p.entropy, p.scored_logprobs);
}

void solve_plain_scores(const Problem& p, const Loops& loops, const ThreadPool& pool) {
  with_edited_source(p, /*edited=*/false, [&](auto source) {
    using Source = decltype(source);
    if constexpr (std::is_same_v<typename Source::Value, float>) {
      GroupRows::for_each(p, pool, [&](GroupRows rows) { score_group<Source>(p, rows, loops); });
    }
  });
}

}  // namespace jax_sample::cpu
