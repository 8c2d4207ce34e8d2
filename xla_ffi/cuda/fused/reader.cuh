// Loading: one pass over a row from HBM, and later ones that touch only what can matter.
//
// The aligned middle of the row is dealt to the cluster's threads packet by packet. The few tokens
// before and after it, its edges, are loaded singly, so that no load ever leaves the row.
#pragma once

#include "core/order.h"
#include "cuda/fused/cluster.cuh"
#include "cuda/fused/packet.cuh"
#include "cuda/fused/queue.cuh"

namespace jax_sample::cuda {

template <class Logit>
class Reader {
 public:
  using Value = ValueOf<Logit>;
  using Rank = RankOf<Value>;

  JAX_SAMPLE_INLINE explicit Reader(Logits<Logit> logits) : logits_(logits) {
    const uint32_t misaligned = -reinterpret_cast<uintptr_t>(logits.data) % 16 / sizeof(Logit);
    head_ = lesser<uint32_t>(misaligned, logits.size);
    middle_ = reinterpret_cast<const uint4*>(logits.data + head_);
    packets_ = (logits.size - head_) / kTokens;
    // A cluster has a power of two of threads.
    loads_ = (packets_ + stride() - 1) >> (31 - __clz(stride()));
    section_loads_ = (loads_ + kSectionsPerThread - 1) / kSectionsPerThread;
  }

  JAX_SAMPLE_INLINE int32_t size() const { return logits_.size; }
  JAX_SAMPLE_INLINE Value at(uint32_t token) const { return logits_.at(token); }

  // The first pass. Returns this thread's maximum, or NaN, and notes that of each of its sections.
  JAX_SAMPLE_INLINE Value scan_maxima() {
    Value thread_max = -kInfinity;
    if (has_edge()) asm volatile("prefetch.global.L1 [%0];" ::"l"(logits_.data + edge_token()));
    for (uint32_t section = 0, load = 0; load < loads_; ++section) {
      Value section_max = -kInfinity;
#pragma unroll 1
      for (const uint32_t end = lesser(load + section_loads_, loads_); load < end; ++load) {
        Load loaded = fetch(first_packet(load));
#pragma unroll
        for (int at = 1; at < kPacketsPerLoad; ++at) {
          if (loaded.has(at)) loaded.packets[0].raise_to(loaded.packets[at]);
        }
        if (loaded.has(0)) section_max = max_or_nan(section_max, loaded.packets[0].max());
      }
      noted_max(section) = coarse_key(section_max);
      thread_max = max_or_nan(thread_max, section_max);
    }
    return has_edge() ? max_or_nan(thread_max, at(edge_token())) : thread_max;
  }

  // Calls visit(logit) for every token.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_logit(Visit visit) const {
    if (has_edge()) visit(at(edge_token()));
#pragma unroll 1
    for (uint32_t load = 0; load < loads_; ++load) {
      const Load loaded = fetch(first_packet(load));
#pragma unroll
      for (int at = 0; at < kPacketsPerLoad; ++at) {
        if (!loaded.has(at)) break;
#pragma unroll
        for (int token = 0; token < kTokens; ++token) visit(loaded.packets[at].value(token));
      }
    }
  }

  // Calls visit(logit, token, rank) for the tokens in `window` that pass screen(token). Sections
  // whose maximum falls short are not read again.
  template <class Screen, class Visit>
  JAX_SAMPLE_INLINE void for_each_in(Window<Value> window, Screen screen, Visit visit) const {
    const Value least = Order<Value>::value(window.lowest);
    const auto floor = Packet<Logit>::floor_of(least);
    const uint32_t mine = sections_reaching(least);
    // Lanes go in step, which coalesces their loads, unless going alone saves many round trips.
    const uint32_t anyones = __reduce_or_sync(kAllLanes, mine);
    const bool alone = 3 * warp_reduce<Max>(uint32_t(__popc(mine))) <= 2 * __popc(anyones);
    uint32_t sections = alone ? mine : anyones, step = 0;

    WarpQueue queue(shared_array<uint32_t>(Layout::kQueues));
    uint32_t marks = has_edge(), first = edge_token();
    while (true) {
      while (queue.size() < kWarp) {
        if (const uint32_t total = warp_reduce<Sum>(uint32_t(__popc(marks)))) {
          const uint32_t taken = total > WarpQueue::kMostAtOnce ? marks & 0xffff : marks;
          marks ^= taken;
          const uint32_t gap = (Cluster::lanes() - 1) * kTokens;
          queue.add(taken, [&](uint32_t mark) { return first + mark + mark / kTokens * gap; });
          continue;
        }
        if (!__any_sync(kAllLanes, sections)) break;
        const bool wanted = sections & -sections & mine;
        const uint32_t packet =
            wanted ? first_packet((__ffs(sections) - 1) * section_loads_ + step) : packets_;
        if (++step == section_loads_) step = 0, sections &= sections - 1;
        const Load loaded = fetch(packet);
        marks = Packet<Logit>::marks(loaded.packets, floor) & loaded.tokens();
        first = first_token(packet);
      }
      if (queue.size() == 0) return;
      const bool last = queue.size() < kWarp;
      queue.drain([&](uint32_t token, bool queued) {
        if (!(screen(token) & queued)) return;
        const Value logit = at(token);  // from L1, where the load that marked it left it
        const Rank rank = Order<Value>::rank(logit, token);
        if (window.contains(rank)) visit(logit, token, rank);
      });
      if (last) return;
    }
  }

  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_in(Window<Value> window, Visit visit) const {
    for_each_in(window, [](uint32_t) { return true; }, visit);
  }

 private:
  static constexpr int kTokens = Packet<Logit>::kTokens;
  using Layout = SharedLayout<Rank>;

  struct Load {
    Packet<Logit> packets[kPacketsPerLoad];
    int32_t to_end;  // packets from the first one to the row's end; any past it hold nothing

    JAX_SAMPLE_INLINE bool has(int at) const { return int32_t(at * Cluster::lanes()) < to_end; }

    JAX_SAMPLE_INLINE uint32_t tokens() const {
      uint32_t marks = 0;
#pragma unroll
      for (int at = 0; at < kPacketsPerLoad; ++at) {
        if (has(at)) marks |= ((1u << kTokens) - 1) << at * kTokens;
      }
      return marks;
    }
  };

  static JAX_SAMPLE_INLINE uint32_t stride() { return kPacketsPerLoad * Cluster::lanes(); }

  static JAX_SAMPLE_INLINE uint32_t first_packet(uint32_t load) {
    return load * stride() + Cluster::lane();
  }

  JAX_SAMPLE_INLINE uint32_t first_token(uint32_t packet) const { return head_ + packet * kTokens; }

  JAX_SAMPLE_INLINE bool has_edge() const { return Cluster::lane() < size() - packets_ * kTokens; }

  JAX_SAMPLE_INLINE uint32_t edge_token() const {
    return Cluster::lane() + (Cluster::lane() < head_ ? 0 : packets_ * kTokens);
  }

  JAX_SAMPLE_INLINE Load fetch(uint32_t first) const {
    Load loaded;
    loaded.to_end = packets_ - first;
#pragma unroll
    for (int at = 0; at < kPacketsPerLoad; ++at) {
      loaded.packets[at] = bit_cast<Packet<Logit>>(
          loaded.has(at) ? __ldg(middle_ + (first + at * Cluster::lanes())) : uint4{});
    }
    if (logits_.mask.present()) {
      // A thread's packets are whole words apart, so they all start at the same bit.
      const uint32_t token = first_token(first), bit = token % 32;
      const uint32_t* words = logits_.mask.words + token / 32;
      const int32_t words_left = logits_.mask.word_count - token / 32;
      const int32_t straddled_left = bit + kTokens > 32 ? words_left : 0;
#pragma unroll
      for (int at = 0; at < kPacketsPerLoad; ++at) {
        const int32_t word = at * (Cluster::lanes() * kTokens / 32);
        const uint32_t low = word < words_left ? __ldg(words + word) : 0;
        const uint32_t high = word + 1 < straddled_left ? __ldg(words + word + 1) : 0;
        loaded.packets[at].keep(__funnelshift_r(low, high, bit));
      }
    }
    return loaded;
  }

  // Rounds monotonically, so comparing two of these never rules out a section wrongly.
  static JAX_SAMPLE_INLINE uint16_t coarse_key(Value value) {
    return Order<float>::key(float(value)) >> 16;
  }

  static JAX_SAMPLE_INLINE uint16_t& noted_max(uint32_t section) {
    return shared_array<uint16_t>(Layout::kSectionMaxima)[section * blockDim.x + threadIdx.x];
  }

  JAX_SAMPLE_INLINE uint32_t sections_reaching(Value least) const {
    const uint16_t floor = coarse_key(least);
    uint32_t sections = 0;
#pragma unroll 1
    for (uint32_t section = 0; section * section_loads_ < loads_; ++section) {
      sections |= uint32_t(noted_max(section) >= floor) << section;
    }
    return sections;
  }

  const Logits<Logit> logits_;
  const uint4* middle_;
  uint32_t head_;           // tokens before the first aligned one
  uint32_t packets_;        // in the row's aligned middle
  uint32_t loads_;          // that each thread makes in a pass
  uint32_t section_loads_;  // that share one noted maximum
};

}  // namespace jax_sample::cuda
