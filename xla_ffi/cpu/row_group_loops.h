// The vector loops over a RowGroup. Only loops.cc may include this.
#pragma once

#include "core/noise.h"
#include "cpu/row_group.h"
#include "cpu/weight_sum.h"

namespace jax_sample::cpu {
namespace {

void find_maxima(RowGroup& group) {
  for (int32_t row = 0; row < RowGroup::kRows; row += kLanes) {
    Floats maximum = load<Floats>(&group.logits[0][row]);
    for (int32_t token = 1; token < group.vocab; ++token) {
      const Floats logit = load<Floats>(&group.logits[token][row]);
      maximum = (logit > maximum) | (logit != logit) ? logit : maximum;
    }
    store(group.maximum + row, maximum);
  }
}

// A token's position is the number of tokens before it. Unlike a sort, this has no branch.
void rank_rows(RowGroup& group) {
  const int32_t vocab = group.vocab;
  for (int32_t token = 0; token < vocab; ++token) {
    for (int32_t row = 0; row < RowGroup::kRows; row += kLanes) {
      const auto logits_of = [&](int32_t any) { return load<Floats>(&group.logits[any][row]); };
      const Floats own = logits_of(token);
      Ints before = {};
      for (int32_t other = 0; other < token; ++other)
        before = logits_of(other) >= own ? before + 1 : before;
      for (int32_t other = token + 1; other < vocab; ++other)
        before = logits_of(other) > own ? before + 1 : before;
      store(&group.positions[token][row], before);
    }
  }
}

// Scale::log2_weight, with another row's scale in each lane.
JAX_SAMPLE_INLINE Floats log2_weights(const RowGroup& group, const RowGroup::Scales& scales,
                                      int32_t token, int32_t row) {
  const Floats shrink = load<Floats>(scales.shrink + row);
  const Floats gap =
      load<Floats>(&group.logits[token][row]) * shrink - load<Floats>(group.maximum + row) * shrink;
  const Floats exponent = gap * load<Floats>(scales.rate + row);
  return exponent < 0.0f ? exponent : 0.0f;
}

using PerToken = RowGroup::PerToken;

// Each weight has the bits that it has in a tile.
JAX_SAMPLE_INLINE void weigh(const RowGroup& group, const RowGroup::Scales& scales, float unit,
                             PerToken& exponents, PerToken& weights) {
  const auto fill = [vocab = group.vocab](PerToken& values, auto value_at) {
    for (int32_t token = 0; token < vocab; ++token) {
      for (int32_t row = 0; row < RowGroup::kRows; row += kLanes)
        store(&values[token][row], value_at(token, row));
    }
  };
  fill(exponents, [&](int32_t token, int32_t row) {
    return at_least(log2_weights(group, scales, token, row), kLeastExponent);
  });
  fill(weights, [&](int32_t token, int32_t row) {
    return exp2_series<Floats, Words>(load<Floats>(&exponents[token][row]), unit);
  });
}

void weigh_rows(const RowGroup& group, const RowGroup::Scales& scales, float unit,
                PerToken& weights) {
  PerToken exponents;
  weigh(group, scales, unit, exponents, weights);
}

void sum_rows(RowGroup& group, float unit, bool with_surprisal) {
  constexpr int32_t kRows = RowGroup::kRows;
  PerToken exponents, weights;
  weigh(group, group.softmax_scales, unit, exponents, weights);
  for (int32_t row = 0; row < kRows; row += kLanes) {
    WeightSum total, surprisal;
    for (int32_t token = 0; token < group.vocab; ++token) {
      const Floats weight = load<Floats>(&weights[token][row]);
      total.add(weight);
      if (with_surprisal) surprisal.add(weight * -load<Floats>(&exponents[token][row]));
    }
    total.store_lanes(group.total + row), surprisal.store_lanes(group.surprisal + row);
  }
}

// Splits a normal number into 2^exponent times a mantissa between sqrt(1/2) and sqrt(2). The
// logarithm of that mantissa m is 2 atanh(s), where s = (m - 1) / (m + 1) is at most 0.172 in size.
template <class Floats, class Ints, class Words>
JAX_SAMPLE_INLINE Floats mantissa_of(Floats x, Ints& exponent) {
  exponent = (bit_cast<Ints>(x) - bit_cast<int32_t>(0.70710678f)) >> 23;
  return bit_cast<Floats>(bit_cast<Words>(x) - (bit_cast<Words>(exponent) << 23));
}

// accurate_log rounds a float64 logarithm to float32. The series here stops at s^13, and so is
// within s^14 / 14 = 1.4e-12 of the same number, as a share of it. If all numbers within kMargin of
// the series round to one float32, that is accurate_log's too. About one row in 4,000 fails this.
void log_totals(RowGroup& group, float unit) {
  constexpr double kMargin = 1e-11, kLog2 = 0.6931471805599453;
  for (int32_t row = 0; row < RowGroup::kRows; ++row) {
    int32_t exponent;
    const double m =
        mantissa_of<float, int32_t, uint32_t>(float(int64_t(group.total[row])) / unit, exponent);
    const double s = (m - 1) / (m + 1), square = s * s;
    double series = 2.0 / 13;
    for (int power = 11; power > 0; power -= 2) series = series * square + 2.0 / power;
    const double log = exponent * kLog2 + s * series;
    const float below = float(log * (1 - kMargin)), above = float(log * (1 + kMargin));
    group.log_total[row] = below == above ? below : kNaN;
  }
}

// log2 of a normal number, to within 1e-6 of itself.
JAX_SAMPLE_INLINE Floats estimate_log2(Floats x) {
  Ints e;
  const Floats m = mantissa_of<Floats, Ints, Words>(x, e);
  const Floats s = (m - 1.0f) / (m + 1.0f), square = s * s;
  const Floats series = 1.0f + square * (1 / 3.0f + square * (1 / 5.0f + square * (1 / 7.0f)));
  return __builtin_convertvector(e, Floats) + s * series * (2 * kLog2E);
}

// A token's estimate is its score divided by log(2), plus a constant. For one that can win, both
// terms are under 32 in size, so it errs by less than 1e-4, and so does the exact float32 score.
// The margin is more than twice what that makes for two tokens.
void draw_rows(RowGroup& group, const Noise& noise) {
  constexpr float kMargin = 1e-3f;
  constexpr int32_t kRows = RowGroup::kRows;
  // These are separate loops so that the CPU can overlap the hashes of several vectors.
  uint32_t bits[RowGroup::kMostVocab][kRows];
  for (int32_t token = 0; token < group.vocab; ++token) {
    for (int32_t row = 0; row < kRows; row += kLanes) {
      const Words first = load<Words>(group.lower_counter + row), lower = first + uint32_t(token);
      const Words upper = load<Words>(group.upper_counter + row) - Words(lower < first);
      store(&bits[token][row], threefry_bits(load<Words>(group.key0 + row),
                                             load<Words>(group.key1 + row), upper, lower));
    }
  }
  for (int32_t row = 0; row < kRows; row += kLanes) {
    Floats best = Floats{} - kInfinity, runner_up = best;
    Ints winner = {};
    for (int32_t token = 0; token < group.vocab; ++token) {
      const Ints steps = Ints(noise.uniform_steps(load<Words>(&bits[token][row])));
      const Floats u = __builtin_convertvector(steps, Floats) * noise.uniform_step();
      const Floats estimate = log2_weights(group, group.draw_scales, token, row) -
                              estimate_log2(-estimate_log2(u > FLT_MIN ? u : FLT_MIN));
      runner_up = max(runner_up, min(estimate, best));
      winner = estimate > best ? token : winner;
      best = max(best, estimate);
    }
    store(group.winner + row, best - runner_up > kMargin ? winner : -1);
  }
}

}  // namespace
}  // namespace jax_sample::cpu
