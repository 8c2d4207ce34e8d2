// The draw of a row with no filter, made during its first pass, so that the row is read once.
//
// The maximum is not known yet, and an exact score depends on it. But it shifts all scores alike,
// so estimates without it find the winner, unless two are too close to call.
#pragma once

#include "core/streamed_row.h"
#include "cuda/contestant.cuh"
#include "cuda/fused/sieve.cuh"

namespace jax_sample::cuda {

struct alignas(16) Standings {
  Lead lead;
  uint32_t max_key;
};

template <>
JAX_SAMPLE_INLINE Standings warp_reduce<Max, Standings>(Standings own) {
  return {warp_reduce<Max>(own.lead), warp_reduce<Max>(own.max_key)};
}

// Also does the work of Reader::scan_maxima, whose result it leaves in `thread_max`.
template <class Logit>
JAX_SAMPLE_INLINE FirstPass<float> race(Cluster& cluster, Reader<Logit>& reader, Noise noise,
                                        float temperature, float& thread_max) {
  using Keys = Order<float>;
  // Sharing a lead takes as long as hashing this many tokens a thread would save.
  constexpr uint32_t kFewTokens = 16;
  noise.high = false;
  const float rate = kLog2E * reciprocal(temperature),
              logits_per_score = temperature * (1 / kLog2E);
  Contestant contestant(noise);

  // Every token of the opening is hashed, to find a lead that prunes the rest.
  const bool few = reader.size() <= kFewTokens * Cluster::lanes();
  const uint32_t opening = few ? ~0u : (1u << reader.kTokens) - 1;
  uint32_t load = 0, section = 0, step = 0;
  float lead = -FLT_MAX, highest_queued = -kInfinity, section_max = -kInfinity;
  thread_max = -kInfinity;

  const auto next = [&](Marked& marked, bool any_queued) {
    if (load >= reader.loads()) {
      marked = reader.edge();
      contestant.require_noise(-kInfinity);
      return load++ == reader.loads();
    }
    const uint32_t number = load++, first = reader.first_packet(number);
    const auto loaded = reader.fetch(first);
    if (!few) {
      const uint32_t key = warp_reduce<Max>(Keys::key(fmaxf(lead, contestant.best_estimate())));
      // Likely tokens come early, so the lead settles, and is shared ever more rarely.
      lead = Keys::value_of_key(number & (number - 1) ? key : cluster.reduce<Max>(key));
    }

    const float later_max = loaded.template max<1>();
    const float load_max =
        loaded.has(0) ? max_or_nan(later_max, loaded.packets[0].max()) : later_max;
    section_max = max_or_nan(section_max, load_max), thread_max = max_or_nan(thread_max, load_max);
    reader.note(section, section_max);
    if (++step == reader.section_loads()) ++section, step = 0, section_max = -kInfinity;

    if (few) return true;

    const float own_highest = number || any_queued ? load_max : later_max;
    const float highest = Keys::value_of_key(warp_reduce<Max>(Keys::key(own_highest)));
    highest_queued = any_queued ? fmaxf(highest_queued, highest) : highest;
    const float least = fmaxf((lead - noise.most() * kLog2E) * logits_per_score, -FLT_MAX);
    if (highest < least) return true;
    contestant.require_noise(lead - highest_queued * rate);
    const uint32_t marks = Packet<Logit>::marks(loaded.packets, Packet<Logit>::floor_of(least));
    marked = {marks & reader.present(first) & (number ? ~0u : ~opening), reader.first_token(first)};
    return true;
  };
  const uint32_t first = reader.first_packet(0);
  const Marked opened = {reader.present(first) & opening, reader.first_token(first)};
  for_each_marked<Contestant::kRun>(
      reader, opened, next, [&](auto run, uint32_t first, uint32_t marks) {
        contestant.try_run<run.value>(reader, first, marks,
                                      [&](float logit, uint32_t) { return logit * rate; });
      });

  thread_max = reader.with_edge(thread_max);
  const Standings result =
      cluster.reduce<Max>(Standings{contestant.lead(), Keys::key_or_nan(thread_max)});
  const bool settled =
      result.lead.is_settled() && fabsf(result.lead.estimate()) < Lead::kLargestEstimate;
  return {Keys::value_of_key(result.max_key), settled ? int32_t(result.lead.token) : -1};
}

}  // namespace jax_sample::cuda
