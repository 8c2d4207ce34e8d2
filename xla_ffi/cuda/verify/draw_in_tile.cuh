// The Gumbel draw from a residual, within one tile.
#pragma once

#include "core/residual.h"
#include "cuda/common/tile.cuh"
#include "cuda/tiled/tile_queue.cuh"

namespace jax_sample::cuda {

// A warp's share of a row: those tokens of a tile that have a bit in `marks`.
struct TileShare {
  uint32_t tile, marks = ~0u;
};

// Drops the queued tokens whose noise cannot take them to `score`, which are nearly all, and
// returns how many are left.
template <class Source>
JAX_SAMPLE_INLINE uint32_t drop_losers(const Draw draw, const Source& row, uint32_t start,
                                       float score, TileQueue& queue, uint32_t count) {
  constexpr int kRun = 4;  // Hashes that run side by side hide each other's latency.
  const auto* const tile = opaque(row.data + start);
  uint32_t passed = 0;
#pragma unroll 1
  for (uint32_t first = warp_lane(); first - warp_lane() < count; first += kRun * kWarp) {
    uint32_t places[kRun];
    float stored[kRun];
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      places[at] = queue.places[min(first + at * kWarp, count - 1)];
      stored[at] = widen(tile[places[at]]);
    }
    if (!row.transform.is_uncapped()) {
#pragma unroll
      for (float& logit : stored) logit = row.transform(logit);
    }
    uint32_t passes = 0;
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      const float u = draw.noise.uniform(start + places[at]);
      passes |= draw.may_reach(score, stored[at], float(bit_cast<int32_t>(draw.noise.tail(u))))
                << at;
    }
    if (__builtin_expect(!__any_sync(kAllLanes, passes), true)) continue;
    __syncwarp();
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      const bool stays = passes >> at & 1 && first + at * kWarp < count;
      const uint32_t lanes = __ballot_sync(kAllLanes, stays);
      if (stays) queue.places[passed + __popc(lanes & ((1u << warp_lane()) - 1))] = places[at];
      passed += __popc(lanes);
    }
  }
  __syncwarp();
  return passed;
}

// Queues the tokens that `cut` keeps and whose noise can reach `score`, and a few more, and returns
// their number.
template <class Stored>
JAX_SAMPLE_INLINE uint32_t queue_tile(const Residual& residual, TileShare share,
                                      SortKeyOf<float> cut, float score, TileQueue& queue) {
  using Tile = WarpTile<CappedSource<Stored>>;
  const auto row = residual.target.unedited().as<Stored>();
  const Edits& edits = residual.target.edits();
  const uint32_t start = share.tile * kTileTokens;
  const uint32_t edited = edits.count ? Tile::marks_in(edits.bits(), start) & share.marks : 0;
  const float least = row.transform.stored_threshold(Order<float>::value(cut));
  const uint32_t marks = Tile::by_index(row, share.tile).marks(least) & share.marks & ~edited;
  uint32_t count = queue.fill<Tile>(marks, /*may_take_all=*/false);
  count = drop_losers(residual, row, start, score, queue, count);
  if (!edits.count) return count;

  // An edit may have raised the stored logit, so all the edited tokens are queued.
  const uint32_t own = __popc(edited), through_mine = warp_inclusive_sum(own);
  uint16_t* next = queue.places + count + (through_mine - own);
#pragma unroll 1
  for (uint32_t left = edited; left; left &= left - 1) *next++ = Tile::place_of_first(left);
  __syncwarp();
  return count + __shfl_sync(kAllLanes, through_mine, kWarp - 1);
}

// A warp's work on one tile, which raises the sequence's best candidate. Other warps do that
// meanwhile, which changes how much this one can skip, and not which candidate is the best.
JAX_SAMPLE_INLINE void draw_in_tile(SequenceState& state, const Residual& residual, TileShare share,
                                    TileQueue& queue) {
  auto* shared_best = reinterpret_cast<unsigned long long*>(&state.best);
  const Candidate known = __shfl_sync(kAllLanes, __ldcv(shared_best), 0);
  const SortKeyOf<float> cut = max(residual.target.cut(), residual.reach(Draw::score(known)));
  const auto fill = [&](auto stored) {
    return queue_tile<decltype(stored)>(residual, share, cut, Draw::score(known), queue);
  };
  const LogitType type = residual.target.unedited().type;
  const uint32_t count = type == LogitType::kFloat32   ? fill(float{})
                         : type == LogitType::kFloat16 ? fill(Float16{})
                                                       : fill(BFloat16{});
  if (count == 0) return;
  Candidate best = known;
#pragma unroll 1
  for (uint32_t at = warp_lane(); at < count; at += kWarp) {
    const int32_t token = share.tile * kTileTokens + queue.places[at];
    best = residual.consider(best, residual.target.kept_logit(token), token);
  }
  best = warp_reduce<Max>(best);
  if (warp_lane() == 0 && best > known) atomicMax(shared_best, best);
}

}  // namespace jax_sample::cuda
