// The places of a tile's marked tokens, packed so that the hash runs on full warps.
#pragma once

#include "cuda/common/tile.cuh"

namespace jax_sample::cuda {

struct alignas(16) TileQueue {
  // Returns the number of tokens queued. Copies of the first fill up the last warp's worth.
  // With `may_take_all`, the unmarked ones come too if compaction would cost more than it saves.
  template <class Tile>
  JAX_SAMPLE_INLINE uint32_t fill(uint32_t marks, bool may_take_all) {
    constexpr uint32_t kMostCompacted = kTileTokens * 7 / 8, kFew = 160;
    const uint32_t own = __popc(marks), count = warp_reduce<Sum>(own);
    __syncwarp();
    if (count == kTileTokens || (count > kMostCompacted && may_take_all)) return take_all();

    uint16_t* next = places + (warp_inclusive_sum(own) - own);
    if (count <= kFew) {
#pragma unroll 1
      for (; marks; marks &= marks - 1) *next++ = Tile::place_of_first(marks);
    } else {
      const uint32_t lane_offset = opaque(Tile::lane_offset());
#pragma unroll
      for (uint32_t mark = 0; mark < 32; ++mark) {
        if (marks >> mark & 1) *next++ = lane_offset + Tile::mark_offset(mark);
      }
    }
    __syncwarp();
    if (warp_lane() < -count % kWarp) places[count + warp_lane()] = places[0];
    __syncwarp();
    return count;
  }

  uint16_t places[kTileTokens];

 private:
  JAX_SAMPLE_INLINE uint32_t take_all() {
    constexpr uint32_t kBothHalves = 0x10001;
#pragma unroll
    for (uint32_t first = 0; first < kTileTokens / 8; first += kWarp) {
      const uint32_t at = first + warp_lane(), pair = 8 * at * kBothHalves + 0x10000;
      reinterpret_cast<uint4*>(places)[at] = {pair, pair + 2 * kBothHalves, pair + 4 * kBothHalves,
                                              pair + 6 * kBothHalves};
    }
    __syncwarp();
    return kTileTokens;
  }
};

}  // namespace jax_sample::cuda
