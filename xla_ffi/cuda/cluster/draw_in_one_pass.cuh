// The draw of a row with no filter, made during its first pass, so that the row is read once.
//
// The maximum is not known yet, and an exact score depends on it. But it shifts all scores alike,
// so estimates without it find the winner, unless two are too close to call.
#pragma once

#include "core/streamed_row.h"
#include "cuda/cluster/compaction.cuh"
#include "cuda/common/approx_argmax.cuh"

namespace jax_sample::cuda {

struct alignas(16) BestAndMax {
  ApproxBest best;
  uint32_t max_bits;
};

template <>
JAX_SAMPLE_INLINE BestAndMax warp_reduce<Max, BestAndMax>(BestAndMax own) {
  return {warp_reduce<Max>(own.best), warp_reduce<Max>(own.max_bits)};
}

// Also does the work of Reader::scan_maxima, whose result it leaves in `thread_max`.
template <class Logit>
JAX_SAMPLE_INLINE FirstPass<float> draw_in_one_pass(Cluster& cluster, Reader<Logit>& reader,
                                                    Noise noise, float temperature,
                                                    float& thread_max) {
  using Keys = Order<float>;
  // Sharing a lead takes as long as hashing this many tokens a thread would save.
  constexpr uint32_t kFewTokens = 16;
  noise.high = false;
  const float rate = kLog2E * reciprocal(temperature),
              logits_per_score = temperature * (1 / kLog2E);
  ApproxArgmax argmax(noise);

  // Every token of the opening is hashed, to find a lead that prunes the rest.
  const bool few = reader.size() <= kFewTokens * Cluster::lanes();
  const uint32_t opening = few ? ~0u : (1u << reader.kTokens) - 1;
  uint32_t load = 0, section = 0, step = 0;
  float best = -FLT_MAX, highest_queued = -kInfinity, section_max = -kInfinity;
  thread_max = -kInfinity;

  const auto next = [&](Marked& marked, bool any_queued) {
    if (load >= reader.loads()) {
      marked = reader.edge();
      argmax.require_noise(-kInfinity);
      return load++ == reader.loads();
    }
    const uint32_t number = load++, first = reader.first_packet(number);
    const auto loaded = reader.fetch(first);
    if (!few) {
      const uint32_t key = warp_reduce<Max>(Keys::bits(fmaxf(best, argmax.best_estimate())));
      // Likely tokens come early, so the lead settles, and is shared ever more rarely.
      best = Keys::value_of_bits(number & (number - 1) ? key : cluster.reduce<Max>(key));
    }

    const float later_max = loaded.template max<1>();
    const float load_max =
        loaded.has(0) ? max_or_nan(later_max, loaded.packets[0].max()) : later_max;
    section_max = max_or_nan(section_max, load_max), thread_max = max_or_nan(thread_max, load_max);
    reader.store_section_max(section, section_max);
    if (++step == reader.section_loads()) ++section, step = 0, section_max = -kInfinity;

    if (few) return true;

    const float own_highest = number || any_queued ? load_max : later_max;
    const float highest = Keys::value_of_bits(warp_reduce<Max>(Keys::bits(own_highest)));
    highest_queued = any_queued ? fmaxf(highest_queued, highest) : highest;
    const float least = fmaxf((best - noise.most() * kLog2E) * logits_per_score, -FLT_MAX);
    if (highest < least) return true;
    argmax.require_noise(best - highest_queued * rate);
    const uint32_t marks = Packet<Logit>::marks(loaded.packets, Packet<Logit>::threshold_of(least));
    marked = {marks & reader.present(first) & (number ? ~0u : ~opening), reader.first_token(first)};
    return true;
  };
  const uint32_t first = reader.first_packet(0);
  const Marked opened = {reader.present(first) & opening, reader.first_token(first)};
  for_each_marked<ApproxArgmax::kRun>(
      reader, opened, next, [&](auto run, uint32_t first, uint32_t marks) {
        argmax.try_run<run.value>(reader, first, marks,
                                  [&](float logit, uint32_t) { return logit * rate; });
      });

  thread_max = reader.with_edge(thread_max);
  const BestAndMax result =
      cluster.reduce<Max>(BestAndMax{argmax.best(), Keys::bits_or_nan(thread_max)});
  const bool certain =
      result.best.is_certain() && fabsf(result.best.estimate()) < ApproxBest::kLargestEstimate;
  return {Keys::value_of_bits(result.max_bits), certain ? int32_t(result.best.token) : -1};
}

}  // namespace jax_sample::cuda
