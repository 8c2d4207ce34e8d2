// The draw among the tokens of a window, once the row's maximum is known.
#pragma once

#include "cuda/contestant.cuh"
#include "cuda/fused/sieve.cuh"

namespace jax_sample::cuda {

template <class Logit>
JAX_SAMPLE_INLINE Lead lead_in(const Reader<Logit>& reader, const Window<float>& window,
                               const Draw& draw, Entry best) {
  Contestant contestant(draw.noise);
  if (best != Draw::opening()) {
    const float estimate = Draw::score(best) * kLog2E;
    contestant.require_noise(estimate -
                             draw.scale.log2_weight(Order<float>::value(window.highest)));
    if (reader.lane() == 0) contestant.enter_estimate(estimate, Order<float>::index(best));
  }
  const auto log2_weight = [&](float logit, uint32_t token) {
    const bool inside = window.contains(Order<float>::rank(logit, token));
    return inside ? draw.scale.log2_weight(logit) : -kInfinity;
  };
  for_each_near<Contestant::kRun>(reader, window, [&](auto run, uint32_t first, uint32_t marks) {
    contestant.try_run<run.value>(reader, first, marks, log2_weight);
  });
  return contestant.lead();
}

// The better of `best` and the window's best. Its token is exact, and its score within 0.001.
template <class Logit>
JAX_SAMPLE_INLINE Entry contest(Cluster& cluster, const Reader<Logit>& reader,
                                const Window<float>& window, const Draw& draw, Entry best) {
  const Lead lead = cluster.reduce<Max>(lead_in(reader.for_a_pass(), window, draw, best));
  const float score = lead.estimate() * (1 / kLog2E);
  if (__builtin_expect(lead.is_settled(), true)) return Order<float>::rank(score, lead.token);

  // Exact scores decide, among the tokens before the window too.
  best = Order<float>::at_least(score - 0.001f);
  for_each_in(reader.for_a_pass(), {window.lowest, Order<float>::kNothing},
              [&](float logit, int32_t token, Entry) { best = draw.enter(best, logit, token); });
  return cluster.reduce<Max>(best);
}

}  // namespace jax_sample::cuda
