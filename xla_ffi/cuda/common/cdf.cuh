// The cdf draw on a GPU: first the tile in which the running weight passes the target, and then the
// token within that tile. Routes differ only in where the tiles' weights come from.
#pragma once

#include "core/draw.h"
#include "cuda/common/softmax.cuh"

namespace jax_sample::cuda {

// Some consecutive tiles, in bins of 2^shift tiles, of which each thread of a block has one.
struct TileBins {
  uint32_t first, end;
  int shift;

  JAX_SAMPLE_INLINE bool contains(uint32_t tile) const { return first <= tile && tile < end; }
  JAX_SAMPLE_INLINE uint32_t bin_of(uint32_t tile) const { return (tile - first) >> shift; }

  JAX_SAMPLE_INLINE TileBins bin(uint32_t number) const {
    const uint32_t start = first + (number << shift);
    return {start, min(start + (1u << shift), end)};
  }
};

// Whether the running weight passes `target` within this thread's part of it.
JAX_SAMPLE_INLINE bool passes_here(Weight target, Weight mine, RunningSum<Weight> running) {
  return running.through_mine - mine <= target && target < running.through_mine;
}

// The bin in which the running weight passes a target.
struct CdfBin {
  Weight weight, target;  // the bin's weight, and what is left of the target within it
  uint32_t number;

  // A tile's float32 sum is not quite the sum of its tokens' weights. Carrying the target over as a
  // share spreads the difference over all of them, where clamping would give it all to the last.
  JAX_SAMPLE_INLINE double share() const { return double(target) / double(weight); }
};

JAX_SAMPLE_INLINE Weight target_at(double share, Weight total) {
  return min(Weight(share * double(total)), total - 1);
}

// A bit for each of `count` tokens from `first` on that lies in the row.
template <class Source>
JAX_SAMPLE_INLINE uint32_t marks_within(const Source& row, uint32_t first, uint32_t count) {
  return (1u << min(count, max<uint32_t>(row.size, first) - first)) - 1;
}

template <class Source, class Weights>
JAX_SAMPLE_INLINE int32_t invert_cdf_in_tile(Block& block, const Source& row, const Weights& cdf,
                                             uint32_t tile, const CdfBin& bin) {
  // Each thread has the same number of consecutive tokens, from 1 to 8.
  constexpr int kMostTokens = kTileTokens / kLeastBlockThreads;
  const uint32_t count = kTileTokens >> (31 - __clz(block.lanes()));
  const uint32_t first = tile * kTileTokens + block.lane() * count;
  float logits[kMostTokens];
  row.read(first, marks_within(row, first, count), logits);
  const double share = bin.share();
  Weight weights[kMostTokens], mine = 0;
#pragma unroll
  for (int at = 0; at < kMostTokens; ++at) mine += weights[at] = cdf.weight(logits[at], first + at);

  const RunningSum<Weight> running = block.running_sum(mine);
  const Weight target = target_at(share, running.total);
  uint32_t token = first;
  Weight through = running.through_mine - mine;
#pragma unroll
  for (const Weight weight : weights) token += (through += weight) <= target;
  return block.broadcast(passes_here(target, mine, running), token);
}

// weigh(bins) gives the weight of this thread's bin: the sum of SoftmaxPartial::on_scale if the row
// keeps all its tokens, and otherwise of the kept tokens' own weights. `u` is over 2^64.
// `cdf` is a Cdf, or anything else that has its `weight`.
template <class Source, class Weights, class Weigh>
JAX_SAMPLE_INLINE int32_t invert_cdf(Block& block, const Source& row, const Weights& cdf,
                                     uint64_t u, Weigh weigh) {
  TileBins bins = {0, indexed_tiles(row.size)};
  CdfBin found;
  // One round is enough unless the row has more tiles than the block has threads.
  for (bool first_round = true; first_round || bins.end - bins.first > 1; first_round = false) {
    bins.shift =
        max(bit_width(uint64_t(bins.end - bins.first - 1)) - (31 - __clz(block.lanes())), 0);
    const Weight mine = weigh(bins);
    const RunningSum<Weight> running = block.running_sum(mine);
    const Weight target = first_round ? __umul64hi(u, running.total) : found.target;
    found = block.broadcast(passes_here(target, mine, running),
                            CdfBin{mine, target - (running.through_mine - mine), block.lane()});
    bins = bins.bin(found.number);
  }
  return invert_cdf_in_tile(block, row, cdf, bins.first, found);
}

}  // namespace jax_sample::cuda
