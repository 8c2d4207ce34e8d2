// The vector loops over a RowGroup. Only loops.cc may include this.
#pragma once

#include "core/noise.h"
#include "cpu/row_group.h"
#include "cpu/vectors.h"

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

// Scale::log2_weight, with another row's scale in each lane.
JAX_SAMPLE_INLINE Floats log2_weights(const RowGroup& group, const RowGroup::Scales& scales,
                                      int32_t token, int32_t row) {
  const Floats shrink = load<Floats>(scales.shrink + row);
  const Floats gap =
      load<Floats>(&group.logits[token][row]) * shrink - load<Floats>(group.maximum + row) * shrink;
  const Floats exponent = gap * load<Floats>(scales.rate + row);
  return exponent < 0.0f ? exponent : 0.0f;
}

// Each weight has the bits that it has in a tile, and sums of integers are the same in any order.
void sum_rows(RowGroup& group, float unit, bool with_surprisal) {
  constexpr int32_t kRows = RowGroup::kRows;
  Weight total[kRows] = {}, surprisal[kRows] = {};
  for (int32_t token = 0; token < group.vocab; ++token) {
    float exponents[kRows], weights[kRows];
    for (int32_t row = 0; row < kRows; row += kLanes) {
      Floats exponent = log2_weights(group, group.softmax_scales, token, row);
      exponent = exponent > kLeastExponent ? exponent : kLeastExponent;
      store(exponents + row, exponent);
      store(weights + row, exp2_series<Floats, Words>(exponent) * unit);
    }
    for (int32_t row = 0; row < kRows; ++row) total[row] += round_weight(weights[row]);
    if (!with_surprisal) continue;
    for (int32_t row = 0; row < kRows; ++row)
      surprisal[row] += round_weight(weights[row] * -exponents[row]);
  }
  memcpy(group.total, total, sizeof total), memcpy(group.surprisal, surprisal, sizeof surprisal);
}

// log2 of a normal number, to within 1e-6 of itself. The number is 2^e times an m between
// sqrt(1/2) and sqrt(2), and log(m) is 2 atanh(s), with s = (m - 1) / (m + 1) at most 0.172.
JAX_SAMPLE_INLINE Floats estimate_log2(Floats x) {
  const Ints e = (Ints(x) - bit_cast<int32_t>(0.70710678f)) >> 23;
  const Floats m = Floats(Words(x) - (Words(e) << 23));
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
