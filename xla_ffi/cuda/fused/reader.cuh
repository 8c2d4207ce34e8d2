// Loading: one pass over a row from HBM, and later ones that touch only what can matter.
//
// The aligned middle of the row is dealt to the cluster's threads packet by packet. The few tokens
// before and after it stay in registers, so that no load ever leaves the row.
#pragma once

#include "core/order.h"
#include "cuda/fused/packet.cuh"
#include "cuda/fused/shared_memory.h"
#include "cuda/team.cuh"

namespace jax_sample::cuda {

template <class Logit>
class Reader {
 public:
  using Value = ValueOf<Logit>;
  using Rank = RankOf<Value>;

  JAX_SAMPLE_INLINE explicit Reader(Logits<Logit> logits) : logits_(logits) {
    const uint32_t misaligned = -reinterpret_cast<uintptr_t>(logits.data) % 16 / sizeof(Logit);
    head_ = lesser<uint32_t>(misaligned, logits.size);
    packets_ = (logits.size - head_) / kTokens;
    // A cluster has a power of two of threads.
    loads_ = (packets_ + stride() - 1) >> (31 - __clz(stride()));
    section_loads_ = (loads_ + kSectionsPerThread - 1) / kSectionsPerThread;
    edge_ = has_edge() ? logits.at(edge_token()) : -kInfinity;
  }

  JAX_SAMPLE_INLINE int32_t size() const { return logits_.size; }
  JAX_SAMPLE_INLINE Value at(uint32_t token) const { return logits_.at(token); }

  // The first pass. Returns this thread's maximum, or NaN, and notes that of each of its sections.
  JAX_SAMPLE_INLINE Value scan_maxima() {
    Value thread_max = -kInfinity;
    for (uint32_t section = 0, load = 0; load < loads_; ++section) {
      Value section_max = -kInfinity;
#pragma unroll 1
      for (const uint32_t end = lesser(load + section_loads_, loads_); load < end; ++load) {
        Load loaded = fetch(first_packet(load));
#pragma unroll
        for (int at = 1; at < kPacketsPerLoad; ++at) loaded.packets[0].raise_to(loaded.packets[at]);
        section_max = max_or_nan(section_max, loaded.packets[0].max());
      }
      noted_max(section) = coarse_key(section_max);
      thread_max = max_or_nan(thread_max, section_max);
    }
    return max_or_nan(thread_max, edge_);
  }

  // Calls visit(logit) for every token, and for some padding of -inf.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_logit(Visit visit) const {
    visit(edge_);
#pragma unroll 1
    for (uint32_t load = 0; load < loads_; ++load) {
      const Load loaded = fetch(first_packet(load));
#pragma unroll
      for (int at = 0; at < kPacketsPerLoad; ++at) {
        if (first_packet(load) + at * Cluster::lanes() >= packets_) break;
#pragma unroll
        for (int token = 0; token < kTokens; ++token) visit(loaded.packets[at].value(token));
      }
    }
  }

  // Calls visit(logit, token, rank) for the tokens in `window`. Sections whose maximum falls short
  // are not read again, and a warp shares out its survivors, so `visit` runs on full warps.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_in(Window<Value> window, Visit visit) const {
    const auto offer = [&](Value logit, int32_t token) {
      const Rank rank = Order<Value>::rank(logit, token);
      if (window.contains(rank)) visit(logit, token, rank);
    };
    if (has_edge()) offer(edge_, edge_token());

    const Value least = Order<Value>::value(window.lowest);
    const auto floor = Packet<Logit>::floor_of(least);
    const uint32_t mine = sections_reaching(least);
    // Lanes go in step, which coalesces their loads, unless going alone saves many round trips.
    const uint32_t anyones = __reduce_or_sync(kAllLanes, mine);
    const bool alone = 2 * warp_reduce<Max>(uint32_t(__popc(mine))) < __popc(anyones);
    for (uint32_t left = alone ? mine : anyones; __any_sync(kAllLanes, left); left &= left - 1) {
      const bool wanted = left & -left & mine;
      uint32_t load = (__ffs(left) - 1) * section_loads_;
#pragma unroll 1
      for (const uint32_t end = load + section_loads_; load != end; ++load) {
        const uint32_t first = wanted ? first_packet(load) : packets_;
        const Load loaded = fetch(first);
        uint32_t marks = 0;
#pragma unroll
        for (int at = 0; at < kPacketsPerLoad; ++at) marks |= loaded.packets[at].marks(floor, at);
        share_out(first < packets_ ? marks : 0, first, offer);
      }
    }
  }

 private:
  static constexpr int kTokens = Packet<Logit>::kTokens;
  using Layout = SharedLayout<Rank>;

  struct Load {
    Packet<Logit> packets[kPacketsPerLoad];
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

  // Packets past the row's end read as -inf.
  JAX_SAMPLE_INLINE Load fetch(uint32_t first) const {
    const uint4* middle = reinterpret_cast<const uint4*>(logits_.data + head_);
    Load loaded = {};
#pragma unroll
    for (int at = 0; at < kPacketsPerLoad; ++at) {
      const uint32_t packet = first + at * Cluster::lanes();
      loaded.packets[at].keep(0);
      if (packet < packets_) loaded.packets[at] = bit_cast<Packet<Logit>>(__ldg(middle + packet));
    }
    if (logits_.mask.present()) {
      // A thread's packets are whole words apart, so they all start at the same bit.
      const uint32_t token = first_token(first), bit = token % 32;
#pragma unroll
      for (int at = 0; at < kPacketsPerLoad; ++at) {
        const uint32_t word = token / 32 + at * (Cluster::lanes() * kTokens / 32);
        const uint32_t next = bit + kTokens > 32 ? logits_.mask.word(word + 1) : 0;
        loaded.packets[at].keep(__funnelshift_r(logits_.mask.word(word), next, bit));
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

  // Compacts the warp's marked tokens through its queue, and offers them one to a lane. Their
  // logits come from L1, where the load that marked them left them.
  template <class Offer>
  JAX_SAMPLE_INLINE void share_out(uint32_t marks, uint32_t first, Offer offer) const {
    const uint32_t total = warp_reduce<Sum>(uint32_t(__popc(marks)));
    if (total == 0) return;
    uint16_t* queue = shared_array<uint16_t>(Layout::kQueues) + threadIdx.x / kWarp * kWarp * 32;
    uint16_t* end = queue + warp_inclusive_sum(uint32_t(__popc(marks)));
    for (uint32_t mark; marks; marks ^= 1u << mark) {
      mark = 31 - __clz(marks);
      *--end = mark * kWarp + warp_lane();
    }
    __syncwarp();
#pragma unroll 1
    for (uint32_t start = 0; start < total; start += kWarp) {
      const bool queued = start + warp_lane() < total;
      const uint32_t entry = queued ? queue[start + warp_lane()] : 0, mark = entry / kWarp;
      const uint32_t packet = __shfl_sync(kAllLanes, first, entry) +
                              Packet<Logit>::packet_of_mark(mark) * Cluster::lanes();
      const uint32_t token = first_token(packet) + Packet<Logit>::token_of_mark(mark);
      if (queued && packet < packets_) offer(at(token), token);
    }
    __syncwarp();
  }

  const Logits<Logit> logits_;
  uint32_t head_;           // tokens before the first aligned one
  uint32_t packets_;        // in the row's aligned middle
  uint32_t loads_;          // that each thread makes in a pass
  uint32_t section_loads_;  // that share one noted maximum
  Value edge_;
};

}  // namespace jax_sample::cuda
