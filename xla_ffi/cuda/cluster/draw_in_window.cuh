// The draw among the tokens of a window, once the row's maximum is known.
#pragma once

#include "cuda/cluster/compaction.cuh"
#include "cuda/common/approx_argmax.cuh"

namespace jax_sample::cuda {

template <class Source>
JAX_SAMPLE_INLINE ApproxBest best_in(const Reader<Source>& reader, const Window<float>& window,
                                     const Draw& draw, Candidate best) {
  ApproxArgmax argmax(draw.noise);
  if (best != Draw::worst()) {
    const float estimate = Draw::score(best) * kLog2E;
    argmax.require_noise(estimate - draw.scale.log2_weight(Order<float>::value(window.highest)));
    if (reader.lane() == 0) argmax.consider_estimate(estimate, Order<float>::index(best));
  }
  const auto log2_weight = [&](float logit, uint32_t token) {
    const bool inside = window.contains(Order<float>::sort_key(logit, token));
    return inside ? draw.scale.log2_weight(logit) : -kInfinity;
  };
  for_each_near<ApproxArgmax::kRun>(reader, window, [&](auto run, uint32_t first, uint32_t marks) {
    argmax.try_run<run.value>(reader.source(), first, marks, log2_weight);
  });
  return argmax.best();
}

// The better of `best` and the window's best. Its token is exact, and its score within 0.001.
template <class Source>
JAX_SAMPLE_INLINE Candidate draw_in_window(Cluster& cluster, const Reader<Source>& reader,
                                           const Window<float>& window, const Draw& draw,
                                           Candidate best) {
  const ApproxBest approx = cluster.reduce<Max>(best_in(reader.for_a_pass(), window, draw, best));
  const float score = approx.estimate() * (1 / kLog2E);
  if (__builtin_expect(approx.is_certain(), true))
    return Order<float>::sort_key(score, approx.token);

  // The estimates were ambiguous, so exact scores decide. The tokens before the window take part
  // too, because `best` was only an estimate itself.
  best = Order<float>::at_least(score - 0.001f);
  for_each_in(
      reader.for_a_pass(), {window.lowest, Order<float>::kNothing},
      [&](float logit, int32_t token, Candidate) { best = draw.consider(best, logit, token); });
  return cluster.reduce<Max>(best);
}

}  // namespace jax_sample::cuda
