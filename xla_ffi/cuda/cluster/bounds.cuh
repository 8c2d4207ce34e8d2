// Cheap, safe bounds on a cut. They only save work: the exact steps that follow decide.
#pragma once

#include "core/streamed_row.h"
#include "cuda/cluster/histogram.cuh"
#include "cuda/cluster/reader.cuh"

namespace jax_sample::cuda {

// A token's bin comes from its distance to the maximum, and a bin's edge is turned back into such a
// distance. The two take at most six float32 roundings of 2^-24 each, or 4e-7 in all, so an edge
// that is moved by this share of itself is on the safe side of every token. Subtracting it from the
// maximum rounds once more, but rounding to the nearest float cannot step over a logit, which is a
// float.
constexpr float kEdgeMargin = 1e-5f;

// A histogram by the bits of a logit's distance from the row's maximum, which suits logits of any
// scale. The first and the last bin are open-ended.
template <class Value>
class DistanceHistogram {
 public:
  JAX_SAMPLE_INLINE explicit DistanceHistogram(Value maximum) : maximum_(maximum) {}

  JAX_SAMPLE_INLINE void count(Value logit) {
    const float distance = logit == maximum_ ? 0 : float(maximum_ - logit);
    bins_.count(min<uint32_t>(max(__float_as_int(distance) - kNearest, 0) >> shift_, last_));
  }

  // The first bin at which the cluster's running count reaches `count`.
  JAX_SAMPLE_INLINE uint32_t bin_reaching(Block& block, Cluster& cluster, int32_t count) const {
    return block.count(block.running_sum(bins_.template total<uint32_t>(cluster)).through_mine <
                       count);
  }

  // No logit in this bin or an earlier one is lower than this.
  JAX_SAMPLE_INLINE Value least_through(uint32_t bin) const {
    return bin >= last_ ? -kInfinity : maximum_ - edge(bin + 1) * (1 + kEdgeMargin);
  }

  // No logit in this bin or a later one is higher than this.
  JAX_SAMPLE_INLINE Value most_from(uint32_t bin) const {
    return bin ? maximum_ - edge(bin) * (1 - kEdgeMargin) : maximum_;
  }

 private:
  using Bins = Histogram<SortKeyOf<Value>>;
  static constexpr int kOctaveBits = 4, kNearest = (127 - 8) << 23;  // 16 octaves, from 2^-8

  JAX_SAMPLE_INLINE float edge(uint32_t bin) const {
    return __int_as_float(kNearest + (bin << shift_));
  }

  const Value maximum_;
  const int shift_ = 23 + kOctaveBits - Bins::bin_bits();
  const uint32_t last_ = Bins::bins() - 1;
  Bins bins_;
};

// A value that at least `count` tokens reach, because that many threads' maxima do. If the threads
// are too few for that, their sections stand in.
template <class Source, class Value>
JAX_SAMPLE_INLINE Value bound_from_maxima(Block& block, Cluster& cluster,
                                          const Reader<Source>& reader, Value thread_max,
                                          Value maximum, int32_t count) {
  DistanceHistogram<Value> histogram(maximum);
  if (Order<Value>::kWide || count <= Cluster::lanes() / 4) {
    histogram.count(thread_max);
  } else {
    reader.for_each_section([&](Value reached) { histogram.count(reached); });
  }
  return histogram.least_through(histogram.bin_reaching(block, cluster, count));
}

// A window that holds token number `count`, from a count of the whole row.
template <class Source>
JAX_SAMPLE_INLINE Window<float> window_from_counts(Block& block, Cluster& cluster,
                                                   const Reader<Source>& reader, float maximum,
                                                   int32_t count) {
  DistanceHistogram<float> histogram(maximum);
  reader.for_each_packet([&](const auto& logits, uint32_t) {
#pragma unroll
    for (const float logit : logits) histogram.count(logit);
  });
  const uint32_t bin = histogram.bin_reaching(block, cluster, count);
  return {Order<float>::at_least(histogram.least_through(bin)),
          Order<float>::at_most(histogram.most_from(bin))};
}

// Brackets top-p's cut from a histogram of counts alone: each token of a bin weighs between what
// the bin's two edges do. A token that has weight B before it, and weight R from itself on, is kept
// if B < share * (B + R), which is (1 - share) * B < share * R. So the token is surely kept if that
// holds for the highest B and the lowest R, and surely dropped if it fails for the lowest B and
// highest R.
template <class Source>
JAX_SAMPLE_INLINE Bracket<float> bracket_from_counts(Block& block, Cluster& cluster,
                                                     const Reader<Source>& reader, float share,
                                                     const Scale<float>& scale) {
  using Bins = Histogram<SortKeyOf<float>>;
  // Tokens past the last bin are not counted. Together they weigh under this much of 1 - share.
  constexpr float kUncounted = 0.1f;
  const float rest = 1 - share, uncounted = kUncounted * rest;
  const float bin_depth = __logf(reader.size() / uncounted) / Bins::bins();  // in z
  const float bin_width = bin_depth * scale.temperature;

  Bins histogram;
  const float maximum = scale.maximum, bins_per_logit = 1 / bin_width;
  reader.template for_each_packet<Source::kPlain>([&](const auto& logits, uint32_t) {
#pragma unroll
    for (const float logit : logits) {
      // Adding 2^23 and rounding down leaves the bin's number in the low bits.
      const float number = __fmaf_rd(maximum - logit, bins_per_logit, 0x1p23f);
      histogram.count(__float_as_uint(fminf(number, 0x1p23f + Bins::bins())) -
                      __float_as_uint(0x1p23f));
    }
  });
  const uint32_t count = histogram.template total<uint32_t>(cluster);

  // Every token of this thread's bin weighs less than `heaviest`, and more than `lightness` times
  // that. Both leave a margin of 5e-4 on their side. The bins end before z = -41, even for 2^31
  // tokens and the top-p nearest to 1. There __expf is off by 6e-6, a bin's edge by 41 * 4e-7, and
  // Scale::weight by 1e-5, which makes under 4e-5 together.
  const float heaviest = __expf(-bin_depth * thread_number()) * 1.0005f;
  const float lightness = __expf(-bin_depth) * 0.999f;
  const RunningSum<float> weight = block.running_sum(count * heaviest);
  // The running sum is a tree of at most 10 float32 additions, so it is off by under 1e-6 of the
  // total. The exact steps also round each token's weight to a whole number, by at most half of 1.
  const float rounding = 1e-5f * weight.total + reader.size() / scale.unit;
  const auto surely_kept = [&](float before) {
    return rest * (before + rounding) < share * (lightness * (weight.total - before) - rounding);
  };
  // The 1% on the uncounted tokens covers __logf and the same errors as above, many times over.
  const float most_after = weight.total - weight.through_mine + 1.01f * uncounted + rounding;
  const bool ends_nucleus =
      rest * (lightness * weight.through_mine - rounding) >= share * most_after;

  // The first bin that may hold the cut, that may hold a dropped token, and that ends the nucleus.
  const uint32_t first_open = block.count(surely_kept(weight.through_mine));
  const bool doubtful = count && !surely_kept(weight.through_mine - heaviest);
  const uint32_t first_doubtful = block.reduce<Min>(doubtful ? thread_number() : Bins::bins());
  const uint32_t last_open = block.count(!ends_nucleus);

  const auto from_bin = [&](uint32_t bin) {
    return Order<float>::at_most(maximum - bin * bin_width * (1 - kEdgeMargin));
  };
  const float least = max(maximum - (last_open + 1) * bin_width * (1 + kEdgeMargin), -FLT_MAX);
  return {{last_open < Bins::bins() ? Order<float>::at_least(least) : scale.finite_cut(),
           from_bin(first_open)},
          from_bin(first_doubtful) + 1};
}

}  // namespace jax_sample::cuda
