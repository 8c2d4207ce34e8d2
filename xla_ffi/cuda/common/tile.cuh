// A tile of a row, which is kTileTokens consecutive tokens, in the registers of a block or of a
// warp. Tokens that are forbidden, edited or outside the row read as -inf, and no load leaves the
// row.
#pragma once

#include "core/logit_source.h"
#include "core/tile_workspace.h"
#include "cuda/common/collectives.cuh"
#include "cuda/common/either_half.h"
#include "cuda/common/packet.cuh"

namespace jax_sample::cuda {

template <class Source>
JAX_SAMPLE_INLINE bool has_all(const Source& row, int32_t first, int32_t count) {
  return row.has(first) && row.has(first + count - 1);
}

// The same mask. The compiler would otherwise work out the row's address again for each word.
JAX_SAMPLE_INLINE Bitmask with_one_address(const Bitmask& mask) {
  return {opaque(mask.words), mask.word_count};
}

// A thread's share of a tile that a block has loaded.
template <class Source, int kThreads>
struct BlockTile {
  static constexpr int kTokens = kTileTokens / kThreads;

  JAX_SAMPLE_INLINE BlockTile(const Source& row, int32_t start) : first(start + threadIdx.x) {
    // A token outside the row loads the row's last logit, and then drops it. Loads with conditions
    // run out of predicate registers, and the later ones then wait for the earlier.
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      const float logit = row.load(row.data + min(token(at), uint32_t(row.size - 1)));
      logits[at] = row.has(token(at)) ? logit : -kInfinity;
    }
    if (!row.mask.present()) return;
    const Bitmask mask = with_one_address(row.mask);
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      if (!mask.allows(token(at))) logits[at] = -kInfinity;
    }
  }

  JAX_SAMPLE_INLINE uint32_t token(int at) const { return first + at * kThreads; }

  int32_t first;
  float logits[kTokens];
};

// A lane's share of a tile that one warp has loaded: 32 stored logits, in packets dealt in turn.
template <class Source>
class WarpTile {
  using Logit = typename Source::Stored;

 public:
  // A lane holds this many consecutive tokens at a time.
  static constexpr int kConsecutive = Packet<Logit>::kTokens;

  // The tile must start on a 16-byte boundary.
  static JAX_SAMPLE_INLINE WarpTile aligned(const Source& row, int32_t start) {
    return WarpTile(row, start, true);
  }

  // The tile of tokens from number * kTileTokens on, wherever the row starts.
  static JAX_SAMPLE_INLINE WarpTile by_index(const Source& row, uint32_t number) {
    return WarpTile(row, number * kTileTokens, reinterpret_cast<uintptr_t>(row.data) % 16 == 0);
  }

  JAX_SAMPLE_INLINE float value(int at) const {
    return transform_(packets_[at / kTokens].value(at % kTokens));
  }

  // The whole tile's maximum, or NaN.
  JAX_SAMPLE_INLINE float maximum() const { return transform_(warp_max(stored_max())); }

  // The lane's greatest stored logit, or NaN.
  JAX_SAMPLE_INLINE float stored_max() const {
    Packet<Logit> highest = packets_[0];
#pragma unroll
    for (int at = 1; at < kPackets; ++at) highest.max_with(packets_[at]);
    return highest.max();
  }

  // A bit for each of the lane's tokens whose stored logit is `least` or more.
  JAX_SAMPLE_INLINE uint32_t marks(float least) const {
    if constexpr (kMayBeFloat16<Source>) least = transform_.encoded(least);
    const auto threshold = Packet<Logit>::threshold_of(least);
    uint32_t marks = 0;
#pragma unroll
    for (int at = 0; at < kPackets; at += kPacketsPerLoad) {
      marks |= Packet<Logit>::marks(packets_ + at, threshold) << at * kTokens;
    }
    return marks;
  }

  // The same for those whose bit is set, in the tile that starts at this token.
  static JAX_SAMPLE_INLINE uint32_t marks_in(const Bitmask& bits, int32_t start) {
    uint32_t marks = 0;
#pragma unroll
    for (int at = 0; at < kPackets; ++at) {
      const uint32_t own = bits_from(bits, start + lane_offset() + at * kStride);
      marks |= (own & ((1u << kTokens) - 1)) << at * kTokens;
    }
    return marks;
  }

  // A marked token's place in the tile is the sum of these two.
  static JAX_SAMPLE_INLINE uint32_t lane_offset() { return threadIdx.x % kWarp * kTokens; }
  static JAX_SAMPLE_INLINE uint32_t mark_offset(uint32_t mark) {
    // This is mark / kTokens * kStride + mark % kTokens in two instructions. The product holds two
    // copies of `mark`, and the mask takes the first term from the upper and the second from the
    // lower.
    return mark * (kWarp + 1) & (kTileTokens - kStride + kTokens - 1);
  }

  static JAX_SAMPLE_INLINE uint32_t place_of_first(uint32_t marks) {
    return lane_offset() | mark_offset(__clz(__brev(marks)));
  }

 private:
  static constexpr int kTokens = Packet<Logit>::kTokens, kStride = kWarp * kTokens;
  static constexpr int kPackets = kTileTokens / kStride;

  JAX_SAMPLE_INLINE WarpTile(const Source& row, int32_t start, bool aligned)
      : transform_(row.transform) {
    const int32_t first = start + lane_offset();
    const Logit* const own = row.data + first;
    if (__builtin_expect(aligned && has_all(row, start, kTileTokens), true)) {
#pragma unroll
      for (int at = 0; at < kPackets; ++at) packets_[at] = load_packet(own + at * kStride);
    } else if (!aligned && has_all(row, start - 1, kTileTokens + 2)) {
#pragma unroll
      for (int at = 0; at < kPackets; ++at)
        packets_[at] = load_unaligned_packet(own + at * kStride);
    } else {
#pragma unroll
      for (int at = 0; at < kPackets; ++at)
        packets_[at] = load_at_edge(row, first + at * kStride, aligned);
    }
    if constexpr (Source::kEdited) {
      if (row.edits.count) {
#pragma unroll
        for (int at = 0; at < kPackets; ++at)
          packets_[at].keep(~bits_from(row.edits.bits(), first + at * kStride));
      }
    }
    if (__builtin_expect(!row.mask.present(), true)) return;
    const Bitmask mask = with_one_address(row.mask);
#pragma unroll
    for (int at = 0; at < kPackets; ++at) packets_[at].keep(bits_from(mask, first + at * kStride));
  }

  static JAX_SAMPLE_INLINE uint32_t bits_from(const Bitmask& bits, int32_t token) {
    return __funnelshift_r(bits.word(token >> 5), bits.word((token >> 5) + 1), token);
  }

  static JAX_SAMPLE_INLINE Packet<Logit> load_at_edge(const Source& row, int32_t first,
                                                      bool aligned) {
    const Logit* const own = opaque(row.data + first);
    if (aligned && has_all(row, first, kTokens)) return load_packet(own);
    return load_packet_in_part(own, -first, row.size - first);
  }

  decltype(Source::transform) transform_;
  Packet<Logit> packets_[kPackets];
};

}  // namespace jax_sample::cuda
