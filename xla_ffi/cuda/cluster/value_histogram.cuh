// Top-p on bfloat16 logits, from a count of each distinct value.
//
// bfloat16 has only 128 values between two powers of two, so a histogram with a bin for each thread
// has one for every value from the maximum down to where weights hardly matter. A bin's weight is
// then exactly its count times one token's. That gives the weight and the size of the nucleus in
// one pass, and leaves open only which of the tokens that tie at the cut are kept.
#pragma once

#include "core/streamed_row.h"
#include "cuda/cluster/histogram.cuh"
#include "cuda/cluster/weight_sums.cuh"

namespace jax_sample::cuda {

// Returns whether the cut is within the histogram, and if so sets `bracket`, with its sums.
template <class Source>
JAX_SAMPLE_INLINE bool bracket_from_values(Block& block, Cluster& cluster,
                                           const Reader<Source>& reader, float share,
                                           const Scale<float>& scale, Bracket<float>& bracket) {
  using Bins = Histogram<SortKeyOf<float>>;
  // Going down from a positive maximum lowers a float's bits, and from a negative one raises them.
  // Either way, a token of the other sign is further off than any bin.
  const uint32_t top = __float_as_uint(scale.maximum), direction = scale.maximum > 0 ? -1 : 1;
  const auto value_of = [&](uint32_t bin) {
    return __uint_as_float(top + direction * (bin << 16));
  };
  // Where the bins end this close to the maximum, the cut is probably beyond them.
  constexpr float kLeastDepth = 8;
  const float beyond = value_of(Bins::bins());
  if (!(beyond > -FLT_MAX && scale.maximum - beyond > kLeastDepth * scale.temperature))
    return false;

  Bins histogram;
  reader.template for_each_packet<true>([&](const auto& logits, uint32_t) {
#pragma unroll
    for (const float logit : logits) {
      histogram.count(min((__float_as_uint(logit) - top) * direction >> 16, Bins::bins()));
    }
  });
  const uint32_t count = histogram.template total<uint32_t>(cluster);

  const Weight each = scale.weight(value_of(thread_number()));
  const RunningSum<Weight> weight = block.running_sum(count * each);
  const Weight before = weight.through_mine - count * each;
  // How many of this bin's tokens are kept in a row of this weight, or 0 if the cut is elsewhere.
  const auto ties_kept = [&](Weight whole_row) -> uint32_t {
    const Weight threshold = share_of(share, whole_row);
    const bool holds_cut = before < threshold && threshold <= weight.through_mine;
    return holds_cut ? (threshold - before - 1) / each + 1 : 0;
  };
  // The tokens beyond the bins are usually too light to move the cut, and then go unweighed.
  uint32_t ties = ties_kept(weight.total);
  const Weight heaviest = scale.weight(beyond);  // The margin below covers the exponential's error.
  const Weight most = weight.total + reader.size() * (heaviest + heaviest / 1024 + 1);
  if (!block.count(ties && before + ties * each >= share_of(share, most))) {
    ties = ties_kept(cluster.reduce<Sum>(weigh_whole_row(reader.for_a_pass(), scale)));
    if (!block.count(ties)) return false;
  }

  struct Found {
    Weight weight_before;
    uint32_t count_before, ties_kept, bin;
  } found = {before, block.running_sum(count).through_mine - count, ties, thread_number()};
  found = block.broadcast(ties, found);

  const float tied = value_of(found.bin);
  bracket = {{Order<float>::at_least(tied), Order<float>::at_most(tied)},
             Order<float>::at_most(tied) + 1,
             {found.weight_before, found.count_before},
             {found.ties_kept * scale.weight(tied), found.ties_kept}};
  return true;
}

}  // namespace jax_sample::cuda
