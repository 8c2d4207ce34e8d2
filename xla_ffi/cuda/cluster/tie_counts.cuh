// The tokens that tie at top-p's cut, counted by their place in the row. The first so many are
// kept, and bfloat16 can have thousands.
#pragma once

#include "cuda/cluster/histogram.cuh"
#include "cuda/common/cdf.cuh"

namespace jax_sample::cuda {

class TieCounts {
 public:
  // If `kept` is 0, this does nothing.
  JAX_SAMPLE_INLINE TieCounts(uint32_t kept, float value) : kept_(kept), value_(value) {}

  // Returns whether the logit ties.
  JAX_SAMPLE_INLINE bool count(float logit, uint32_t bin) {
    const bool ties = kept_ && logit == value_;
    if (ties) counts_.count(bin);
    return ties;
  }

  // Makes the cut exact, and returns the weight of the kept ties in this thread's bin. The bins
  // must cover the row.
  template <class Source>
  JAX_SAMPLE_INLINE Weight settle(Block& block, Cluster& cluster, const Source& row,
                                  const TileBins& bins, Cdf& cdf) {
    if (!kept_) return 0;
    const uint32_t own = counts_.total<uint32_t>(cluster);
    const uint32_t left = kept_ - min(kept_, block.running_sum(own).through_mine - own);
    const uint2 last = block.broadcast(0 < left && left <= own,
                                       uint2{bins.bin(thread_number()).first * kTileTokens, left});
    cdf.cut = Order<float>::sort_key(value_, nth_tie(block, row, last.x, last.y)), cdf.ties = 0;
    return min(left, own) * cdf.scale.weight(value_);
  }

 private:
  // Tie number `number`, counted from 1, among the tokens from `start` on.
  template <class Source>
  JAX_SAMPLE_INLINE uint32_t nth_tie(Block& block, const Source& row, uint32_t start,
                                     uint32_t number) const {
    constexpr int kRun = 4;
#pragma unroll 1
    for (uint32_t first = start + kRun * thread_number();; first += kRun * blockDim.x) {
      float logits[kRun];
      row.read(first, marks_within(row, first, kRun), logits);
      uint32_t marks = 0;
#pragma unroll
      for (int at = 0; at < kRun; ++at) marks |= (logits[at] == value_) << at;
      const RunningSum<uint32_t> running = block.running_sum(uint32_t(__popc(marks)));
      if (number <= running.total) {
        const uint32_t among_own = number - (running.through_mine - __popc(marks));
        const bool holds = among_own - 1 < __popc(marks);
        for (uint32_t at = 1; holds && at < among_own; ++at) marks &= marks - 1;
        return block.broadcast(holds, first + __ffs(marks) - 1);
      }
      number -= running.total;
    }
  }

  const uint32_t kept_;
  const float value_;
  // By the time of a cdf draw, nothing else has a use for this place.
  Histogram<SortKeyOf<float>, SharedLayout<SortKeyOf<float>>::kUnsorted> counts_;
};

}  // namespace jax_sample::cuda
