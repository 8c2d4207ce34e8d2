// The cuts of top-k and top-p in a short row, by bisection on its values.
#pragma once

#include "cuda/short/passes.cuh"

namespace jax_sample::cuda {

// A value above `low` and at most `high`. Any would give the same cut.
//
// Most cuts are within a few temperatures of the maximum, so the first pivots go no further down
// than `reach`. Halving the range of values suits usual rows, but could take hundreds of steps, so
// later pivots halve the range of bit patterns, which takes at most 32.
JAX_SAMPLE_INLINE float choose_pivot(float low, float high, float reach, int step) {
  constexpr int kStepsByValue = 16;
  const float pivot = fmaxf(low / 2 + high / 2, high - reach);
  if (step < kStepsByValue && low < pivot && pivot <= high) return pivot;
  const uint32_t top = Order<float>::bits(high);
  return Order<float>::value_of_bits(top - (top - Order<float>::bits(low)) / 2);
}

// The key of the first token, in the rule's order, at which the running count or weight reaches
// `target`. That token's value must be `low` or more.
template <bool kCounts>
JAX_SAMPLE_INLINE SortKeyOf<float> select(const ShortPasses& row, float low,
                                          const Scale<float>& scale,
                                          std::conditional_t<kCounts, uint32_t, Weight> target) {
  using Amount = decltype(target);
  const Octets all = row.logits.all();
  float high = scale.maximum, reach = 4 * scale.temperature;
  Amount before = 0;  // of the tokens above `high`

  // Each step moves one end of the range past the pivot, to the nearest value that a token has. So
  // the steps depend on how many values there are, and not on how many bits they have.
#pragma unroll 1
  for (int step = 0; low < high; ++step, reach *= 4) {
    const float pivot = choose_pivot(low, high, reach, step);
    float least_above = kInfinity, greatest_below = -kInfinity;
    const auto is_above = [&](float logit) {
      const bool above = logit >= pivot;
      if (above) least_above = fminf(least_above, logit);
      if (!above) greatest_below = fmaxf(greatest_below, logit);
      return above;
    };
    Amount own = 0;
    if constexpr (kCounts) {
      row.logits.for_each(all, [&](float logit, int32_t) {
        if (is_above(logit)) ++own;
      });
    } else {
      row.logits.for_each_marked(
          all, [&](float logit) { return is_above(logit) & (logit <= high); },
          [&](float logit, int32_t) { own += scale.weight(logit); });
    }
    const Amount above = row.lanes.reduce<Sum>(own) + (kCounts ? 0 : before);
    const bool reached = above >= target;
    const float nearest = row.lanes.butterfly(reached ? -least_above : greatest_below,
                                              [](float a, float b) { return fmaxf(a, b); });
    if (reached) {
      low = -nearest;
    } else {
      high = nearest, before = above;
    }
  }

  // The tokens of this value all weigh the same, and go by index.
  const Amount each = kCounts ? 1 : scale.weight(high), missing = target - before;
  const uint32_t earlier_ties = missing <= each ? 0 : (missing - 1) / each;
  const auto is_tie = [&](float logit, int32_t) { return uint32_t(logit == high); };
  return Order<float>::sort_key(high, row.first_exceeding(all, earlier_ties, is_tie));
}

}  // namespace jax_sample::cuda
