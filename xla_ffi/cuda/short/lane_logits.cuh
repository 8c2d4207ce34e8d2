// A lane's share of a short row, as float32 in shared memory: capped, masked, and padded with -inf.
// Only the load knows the stored type, so one kernel serves them all.
//
// The padding has the highest indices, so it comes last in the order, and no cut keeps it.
#pragma once

#include "core/problem.h"
#include "cuda/common/packet.cuh"
#include "cuda/short/lanes.cuh"
#include "cuda/short/layout.h"

namespace jax_sample::cuda {

// Some of a lane's octets, by their numbers within the lane.
struct Octets {
  int32_t first, end;
};

class LaneLogits {
 public:
  // A run is four consecutive tokens. A warp's runs lie side by side in `shared`, one from each
  // lane, so that the lanes never meet in a bank when they read whole runs.
  JAX_SAMPLE_INLINE LaneLogits(const Problem& problem, uint32_t number, ShortLayout layout,
                               const Lanes& lanes, float4* shared)
      : layout_(layout),
        lane_(lanes.lane()),
        runs_(shared + threadIdx.x / kWarp * kWarp * 2 * layout.octets + threadIdx.x % kWarp) {
    const void* const stored = problem.logits.data;
    const uint64_t start =
        problem.batch.place(number, problem.logits.axes) * problem.vocab.row_stride;
    if (problem.type == LogitType::kBFloat16) {
      load(static_cast<const BFloat16*>(stored) + start, problem.vocab.size);
    } else if (problem.type == LogitType::kFloat16) {
      load(static_cast<const Float16*>(stored) + start, problem.vocab.size);
    } else {
      load(static_cast<const float*>(stored) + start, problem.vocab.size);
    }
    if (problem.soft_cap.cap) change([&](float logit, int32_t) { return problem.soft_cap(logit); });
    if (problem.bitmask) {
      const Bitmask mask = problem.logits_of<LogitSource<float>>(number).mask;
      change([&](float logit, int32_t token) { return mask.allows(token) ? logit : -kInfinity; });
    }
    lanes.synchronize();
  }

  JAX_SAMPLE_INLINE Octets all() const { return {0, layout_.octets}; }
  JAX_SAMPLE_INLINE int32_t log2_lanes() const { return layout_.log2_lanes; }

  // The value of any token of the row, whichever lane has it.
  JAX_SAMPLE_INLINE float at(uint32_t token) const {
    const uint32_t octet = token / kOctet, owner = octet & ((1 << layout_.log2_lanes) - 1);
    return value_in(runs_ - lane_ + owner, (octet >> layout_.log2_lanes) * kOctet + token % kOctet);
  }

  // Calls visit(logit, token, place in the octet) for each token of one octet, in order.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_in(int32_t octet, Visit visit) const {
    const float4 low = runs_[2 * octet * kWarp], high = runs_[(2 * octet + 1) * kWarp];
    const float logits[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int at = 0; at < kOctet; ++at) visit(logits[at], token_at(octet * kOctet) + at, at);
  }

  // Calls visit(logit, token) for each token, in order.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each(Octets octets, Visit visit) const {
    int32_t octet = octets.first;
#pragma unroll 1
    do {
      for_each_in(octet, [&](float logit, int32_t token, int) { visit(logit, token); });
    } while (++octet < octets.end);
  }

  // Calls visit(logit, token), in any order, for the tokens for which marked(logit) is true. A warp
  // pays for a visit if any lane makes one, so each lane first marks 32 tokens, and then all lanes
  // go through their own marks together.
  template <class Marked, class Visit>
  JAX_SAMPLE_INLINE void for_each_marked(Octets octets, Marked marked, Visit visit) const {
    constexpr int kOctetsInWord = 32 / kOctet;
#pragma unroll 1
    for (int32_t first = octets.first; first < octets.end; first += kOctetsInWord) {
      uint32_t marks = 0;
#pragma unroll 1
      for (int32_t octet = min(first + kOctetsInWord, octets.end) - 1; octet >= first; --octet) {
        marks <<= kOctet;
        for_each_in(octet, [&](float logit, int32_t, int at) {
          if (marked(logit)) marks |= 1u << at;
        });
      }
#pragma unroll 1
      while (marks) {
        const uint32_t mark = 31 - __clz(marks), place = first * kOctet + mark;
        marks ^= 1u << mark;
        visit(value_in(runs_, place), token_at(place));
      }
    }
  }

 private:
  // A place is a token's number among its lane's.
  JAX_SAMPLE_INLINE int32_t token_at(uint32_t place) const {
    return (place / kOctet * kOctet << layout_.log2_lanes) + lane_ * kOctet + place % kOctet;
  }

  static JAX_SAMPLE_INLINE float value_in(const float4* runs, uint32_t place) {
    return reinterpret_cast<const float*>(runs + place / 4 * kWarp)[place % 4];
  }

  template <class Stored>
  JAX_SAMPLE_INLINE void load(const Stored* row, int32_t size) {
    constexpr int kTokens = Packet<Stored>::kTokens;
    const int32_t places = layout_.octets * kOctet;
    const bool aligned = reinterpret_cast<uintptr_t>(row) % 16 == 0;
    if (aligned && size % kTokens == 0 && places > kOctet) {
#pragma unroll 1
      for (int32_t first = 0; first < places; first += kPacketsPerLoad * kTokens) {
        // All the loads start before the first is needed.
        Packet<Stored> packets[kPacketsPerLoad] = {};
#pragma unroll
        for (int at = 0; at < kPacketsPerLoad; ++at) {
          const int32_t token = token_at(first + at * kTokens);
          packets[at].keep(0);
          if (token < size) packets[at] = load_packet(row + token);
        }
#pragma unroll
        for (int at = 0; at < kPacketsPerLoad; ++at) {
          if (first + at * kTokens < places) store(first + at * kTokens, packets[at]);
        }
      }
      return;
    }
#pragma unroll 1
    for (int32_t first = 0; first < places; first += kOctet) {
      Packet<Stored> packets[kOctet / kTokens];
#pragma unroll
      for (int at = 0; at < kOctet / kTokens; ++at) {
        const int32_t token = token_at(first) + at * kTokens, left = size - token;
        packets[at] = aligned && left >= kTokens ? load_packet(row + token)
                                                 : load_packet_in_part(row + token, 0, left);
      }
#pragma unroll
      for (int at = 0; at < kOctet / kTokens; ++at) store(first + at * kTokens, packets[at]);
    }
  }

  template <class Packet>
  JAX_SAMPLE_INLINE void store(uint32_t place, const Packet& packet) {
#pragma unroll
    for (int at = 0; at < Packet::kTokens; at += 4) {
      runs_[(place + at) / 4 * kWarp] = {packet.value(at), packet.value(at + 1),
                                         packet.value(at + 2), packet.value(at + 3)};
    }
  }

  // Replaces each logit with changed(logit, token).
  template <class Changed>
  JAX_SAMPLE_INLINE void change(Changed changed) {
#pragma unroll 1
    for (int32_t run = 0; run < 2 * layout_.octets; ++run) {
      const float4 old = runs_[run * kWarp];
      const int32_t token = token_at(4 * run);
      runs_[run * kWarp] = {changed(old.x, token), changed(old.y, token + 1),
                            changed(old.z, token + 2), changed(old.w, token + 3)};
    }
  }

  const ShortLayout layout_;
  const uint32_t lane_;
  float4* const runs_;  // this lane's first
};

}  // namespace jax_sample::cuda
