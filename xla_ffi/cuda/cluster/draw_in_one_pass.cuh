// The draw of a row with no filter, made during its first pass, so that the row is read once.
//
// The maximum is not known yet, and an exact score depends on it. But it shifts all scores alike,
// so estimates without it find the winner, unless two are too close to call.
#pragma once

#include "core/streamed_row.h"
#include "cuda/cluster/compaction.cuh"
#include "cuda/common/approx_argmax.cuh"

namespace jax_sample::cuda {

// This also does the work of Reader::scan_maxima, whose result it leaves in `thread_max`.
template <class Source>
JAX_SAMPLE_INLINE FirstPass<float> draw_in_one_pass(Cluster& cluster, Reader<Source>& reader,
                                                    Noise noise, float temperature,
                                                    float& thread_max) {
  using Keys = Order<float>;
  using Packets = Packet<typename Source::Stored>;
  // With up to this many tokens a thread, hashing them all is quicker than sharing a best score.
  constexpr uint32_t kFewTokens = 16;
  noise = noise.as_low();
  const float rate = kLog2E * reciprocal(temperature),
              logits_per_score = temperature * (1 / kLog2E);
  ApproxArgmax argmax(noise);

  // Each thread hashes all of its first packet, to get a best score that prunes the rest.
  const bool few = reader.size() <= kFewTokens * Cluster::lanes();
  const uint32_t unpruned = few ? ~0u : (1u << reader.kTokens) - 1;
  uint32_t load = 0, section = 0, step = 0;
  float best = -FLT_MAX, highest_queued = -kInfinity, section_max = -kInfinity;
  thread_max = -kInfinity;

  const auto next = [&](Marked& marked, bool any_queued) {
    if (load >= reader.loads()) {
      // After the packets come the edge, and then the rounds of the edits.
      const uint32_t round = load++ - reader.loads();
      marked = Source::kEdited && round ? reader.edit_in(round - 1, -FLT_MAX) : reader.edge();
      argmax.require_noise(-kInfinity);
      return round == 0 || reader.has_edits_in(round - 1);
    }
    const uint32_t number = load++, first = reader.first_packet(number);
    const auto loaded = reader.fetch(first);
    if (!few) {
      const uint32_t key = warp_reduce<Max>(Keys::bits(fmaxf(best, argmax.best_estimate())));
      // Likely tokens come early, so the best score soon stops rising. The warp shares it at every
      // load, and the whole cluster only at loads 0, 1, 2, 4, 8 and so on.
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
    const float highest =
        reader.transform(Keys::value_of_bits(warp_reduce<Max>(Keys::bits(own_highest))));
    highest_queued = any_queued ? fmaxf(highest_queued, highest) : highest;
    const float least = fmaxf((best - noise.most() * kLog2E) * logits_per_score, -FLT_MAX);
    if (highest < least) return true;
    argmax.require_noise(best - highest_queued * rate);
    const uint32_t marks = Packets::marks(loaded.packets, reader.threshold(least));
    marked = {marks & reader.present(first) & (number ? ~0u : ~unpruned),
              reader.first_token(first)};
    return true;
  };
  const uint32_t first = reader.first_packet(0);
  const Marked first_marked = {reader.unedited(first, reader.present(first) & unpruned),
                               reader.first_token(first)};
  for_each_marked<ApproxArgmax::kRun>(
      reader, first_marked, next, [&](auto run, uint32_t first, uint32_t marks) {
        argmax.try_run<run.value>(reader.source(), first, marks,
                                  [&](float logit, uint32_t) { return logit * rate; });
      });

  thread_max = reader.with_single_tokens(reader.transform(thread_max));
  const BestAndMax result = cluster.reduce<Max>(BestAndMax::of(argmax.best(), thread_max));
  const bool certain =
      result.best.is_certain() && fabsf(result.best.estimate()) < ApproxBest::kLargestEstimate;
  return {result.maximum(), certain ? int32_t(result.best.token) : -1};
}

}  // namespace jax_sample::cuda
