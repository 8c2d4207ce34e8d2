// Compaction: finding the tokens of a row that can matter, and packing them into full warps.
#pragma once

#include "cuda/cluster/queue.cuh"
#include "cuda/cluster/reader.cuh"

namespace jax_sample::cuda {

// Calls visit(Run, first token, marks) for the tokens in `marked`, and for those that
// next(marked, whether any are queued) puts there, until that returns false. Tokens usually come
// one a lane, through the warp's queue. Where nearly all are marked and `kRun` is above 1, queueing
// costs more than it saves, so each lane visits its own tokens, `kRun` at a time.
template <int kRun, class Source, class Next, class Visit>
JAX_SAMPLE_INLINE void for_each_marked(const Reader<Source>& reader, Marked marked, Next next,
                                       Visit visit) {
  constexpr uint32_t kDenseEighths = 5;
  WarpQueue queue(shared_array<uint32_t>(SharedLayout<SortKeyOf<typename Source::Value>>::kQueues));
  const auto token_of = [&](uint32_t mark) { return reader.token_of(marked.first_token, mark); };
  while (true) {
    while (queue.size() < kWarp) {
      const uint32_t total = warp_reduce<Sum>(uint32_t(__popc(marked.bits)));
      if (total == 0) {
        if (next(marked, queue.size() > 0)) continue;
        break;
      }
      if constexpr (kRun > 1) {
        const uint32_t anyones = warp_or(marked.bits);
        uint32_t runs = 0;
#pragma unroll
        for (int at = 0; at < kRun; ++at) runs |= anyones >> at & ~0u / ((1u << kRun) - 1);
        if (total > __popc(runs) * (kRun * kWarp * kDenseEighths / 8)) {
#pragma unroll 1
          for (; runs; runs &= runs - 1) {
            const uint32_t mark = __ffs(runs) - 1;
            visit(Run<kRun>(), token_of(mark), marked.bits >> mark);
          }
          marked.bits = 0;
          continue;
        }
      }
      const uint32_t taken = total > WarpQueue::kMostAtOnce ? marked.bits & 0xffff : marked.bits;
      marked.bits ^= taken;
      queue.add(taken, token_of);
    }
    if (queue.size() == 0) return;
    const bool last = queue.size() < kWarp;
    queue.drain([&](uint32_t token, bool queued) { visit(Run<1>(), token, queued); });
    if (last) return;
  }
}

// Marks the tokens in `window` and a few more, and visits them as above. Sections whose maximum
// falls short are not read again.
template <int kRun, class Source, class Visit>
JAX_SAMPLE_INLINE void for_each_near(const Reader<Source>& reader,
                                     const Window<typename Source::Value>& window, Visit visit) {
  using Logit = typename Source::Stored;
  using Value = typename Source::Value;
  // With fewer marks than this, a closer look costs more than it can save.
  constexpr int kManyMarks = 4;
  const Value least = Order<Value>::value(window.lowest);
  const Value stored_least = reader.source().transform.stored_threshold(least);
  const auto threshold = Packet<Logit>::threshold_of(stored_least);
  const uint32_t mine = reader.sections_reaching(stored_least);
  // If all lanes visit the same sections, their loads coalesce. Each goes through its own sections
  // only if that saves a third of the trips to memory.
  const uint32_t anyones = warp_or(mine);
  const bool alone = 3 * warp_reduce<Max>(uint32_t(__popc(mine))) <= 2 * __popc(anyones);
  uint32_t sections = alone ? mine : anyones, step = 0;

  const auto next = [&](Marked& marked, bool) {
    if (!__any_sync(kAllLanes, sections)) {
      // The edits come last. `step` has ended at 0, and now counts their rounds.
      if (!reader.has_edits_in(step)) return false;
      marked = reader.edit_in(step++, least);
      return true;
    }
    const uint32_t load = (__ffs(sections) - 1) * reader.section_loads() + step;
    const uint32_t first =
        sections & -sections & mine ? reader.first_packet(load) : reader.packets();
    if (++step == reader.section_loads()) step = 0, sections &= sections - 1;

    const auto loaded = reader.fetch_unmasked(first);
    uint32_t marks = Packet<Logit>::marks(loaded.packets, threshold) & reader.present(first);
    if (least == -kInfinity) {
      marks = reader.present(first);  // even a NaN, which counts as -inf if it is forbidden
    } else if (__popc(marks) >= kManyMarks) {
      if (reader.source().transform.is_uncapped() && window.highest != Order<Value>::kNothing) {
        const auto ceiling = reader.threshold(Order<Value>::value_above(window.highest));
        marks &= ~Packet<Logit>::marks(loaded.packets, ceiling);
      }
      marks &= reader.allowed(first);
    }
    marked = {reader.unedited(first, marks), reader.first_token(first)};
    return true;
  };
  for_each_marked<kRun>(reader, reader.edge(), next, visit);
}

// Calls visit(logit, token, sort key) for the tokens in `window`, which may end in Order::kNothing.
template <class Source, class Visit>
JAX_SAMPLE_INLINE void for_each_in(const Reader<Source>& reader,
                                   const Window<typename Source::Value>& window, Visit visit) {
  for_each_near<1>(reader, window, [&](Run<1>, uint32_t token, bool marked) {
    if (!marked) return;
    const auto logit = reader.at(token);  // from L1, where the load that marked it left it
    const auto key = Order<typename Source::Value>::sort_key(logit, token);
    if (window.contains(key)) visit(logit, token, key);
  });
}

}  // namespace jax_sample::cuda
