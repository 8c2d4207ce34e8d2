// Loading: a row cut into aligned tiles, and a tile in the registers of a block or of a warp.
// Tokens that are forbidden or outside the row read as -inf, and no load leaves the row.
#pragma once

#include "cuda/common/collectives.cuh"
#include "cuda/common/packet.cuh"
#include "cuda/tiled/tiled_problem.cuh"

namespace jax_sample::cuda {

constexpr int32_t kTileThreads = 256;

template <class Logit>
struct TiledRow : LogitSource<Logit> {
  JAX_SAMPLE_INLINE TiledRow(const TiledProblem& p, uint32_t row)
      : LogitSource<Logit>{static_cast<const Logit*>(p.logits) + uint64_t(row) * uint32_t(p.vocab),
                           p.vocab,
                           {p.bitmask.of_row(row), p.mask_words}} {}

  // Negative if the first tile starts before the row.
  JAX_SAMPLE_INLINE int32_t first_token(uint32_t tile) const {
    const uint32_t address = reinterpret_cast<uintptr_t>(this->data);
    return tile * kTileTokens - address % 16 / uint32_t(sizeof(Logit));
  }

  JAX_SAMPLE_INLINE bool has(int32_t token) const { return uint32_t(token) < uint32_t(this->size); }

  JAX_SAMPLE_INLINE bool has_all(int32_t first, int32_t count) const {
    return has(first) && has(first + count - 1);
  }
};

// A thread's share of a tile that a whole block has loaded.
template <class Logit>
struct BlockTile {
  static constexpr int kTokens = kTileTokens / kTileThreads;

  JAX_SAMPLE_INLINE BlockTile(const TiledRow<Logit>& row, uint32_t number)
      : first(row.first_token(number) + threadIdx.x) {
    const Logit* const own = opaque(row.data + first);
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      logits[at] = row.has(token(at)) ? widen(own[at * kTileThreads]) : -kInfinity;
    }
    if (!row.mask.present()) return;
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      if (!row.mask.allows(token(at))) logits[at] = -kInfinity;
    }
  }

  JAX_SAMPLE_INLINE uint32_t token(int at) const { return first + at * kTileThreads; }

  int32_t first;
  float logits[kTokens];
};

// A lane's share of a tile that one warp has loaded: 32 tokens, in packets dealt in turn.
template <class Logit>
class WarpTile {
 public:
  JAX_SAMPLE_INLINE WarpTile(const TiledRow<Logit>& row, uint32_t number) {
    const int32_t start = row.first_token(number), first = start + lane_offset();
    if (__builtin_expect(row.has_all(start, kTileTokens), true)) {
      const Logit* const own = row.data + first;
#pragma unroll
      for (int at = 0; at < kPackets; ++at) packets_[at] = load(own + at * kStride);
    } else {
#pragma unroll
      for (int at = 0; at < kPackets; ++at) packets_[at] = load_at_edge(row, first + at * kStride);
    }
    if (__builtin_expect(!row.mask.present(), true)) return;
#pragma unroll
    for (int at = 0; at < kPackets; ++at) {
      const int32_t token = first + at * kStride, word = token >> 5;
      packets_[at].keep(__funnelshift_r(row.mask.word(word), row.mask.word(word + 1), token));
    }
  }

  // The lane's maximum, or NaN.
  JAX_SAMPLE_INLINE float max() const {
    Packet<Logit> highest = packets_[0];
#pragma unroll
    for (int at = 1; at < kPackets; ++at) highest.max_with(packets_[at]);
    return highest.max();
  }

  // A bit for each of the lane's tokens that reaches `least`.
  JAX_SAMPLE_INLINE uint32_t marks(float least) const {
    const auto threshold = Packet<Logit>::threshold_of(least);
    uint32_t marks = 0;
#pragma unroll
    for (int at = 0; at < kPackets; at += kPacketsPerLoad) {
      marks |= Packet<Logit>::marks(packets_ + at, threshold) << at * kTokens;
    }
    return marks;
  }

  // A marked token's place in the tile is the sum of these two.
  static JAX_SAMPLE_INLINE uint32_t lane_offset() { return threadIdx.x % kWarp * kTokens; }
  static JAX_SAMPLE_INLINE uint32_t mark_offset(uint32_t mark) {
    // The product has `mark` twice, and the mask takes the packet's number from the upper copy.
    return mark * (kWarp + 1) & (kTileTokens - kStride + kTokens - 1);
  }

  static JAX_SAMPLE_INLINE uint32_t place_of_first(uint32_t marks) {
    return lane_offset() | mark_offset(__clz(__brev(marks)));
  }

 private:
  static constexpr int kTokens = Packet<Logit>::kTokens, kStride = kWarp * kTokens;
  static constexpr int kPackets = kTileTokens / kStride;

  static JAX_SAMPLE_INLINE Packet<Logit> load(const Logit* first) {
    return bit_cast<Packet<Logit>>(__ldg(reinterpret_cast<const uint4*>(first)));
  }

  static JAX_SAMPLE_INLINE Packet<Logit> load_at_edge(const TiledRow<Logit>& row, int32_t first) {
    const Logit* const own = opaque(row.data + first);
    if (row.has_all(first, kTokens)) return load(own);
    Packet<Logit> forbidden = {};
    forbidden.keep(0);
    if (first >= row.size) return forbidden;
    struct Tokens {
      Logit of[kTokens];
    } tokens = bit_cast<Tokens>(forbidden);
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      if (row.has(first + at)) tokens.of[at] = own[at];
    }
    return bit_cast<Packet<Logit>>(tokens);
  }

  Packet<Logit> packets_[kPackets];
};

}  // namespace jax_sample::cuda
