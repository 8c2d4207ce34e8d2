// Top-p on bfloat16 logits, from a count of each distinct value.
//
// bfloat16 has only 128 values between two powers of two, so a histogram with a bin for each thread
// has one for every value from the maximum down to where weights hardly matter. A bin's weight is
// then exactly its count times one token's. That gives the weight and the size of the nucleus in
// one pass, and leaves open only which of the tokens that tie at the cut are kept.
#pragma once

#include "core/streamed_row.h"
#include "cuda/cluster/histogram.cuh"
#include "cuda/cluster/reader.cuh"

namespace jax_sample::cuda {

// Returns whether the cut is within the histogram, and if so sets `bracket`, with its sums.
// weigh_row() gives the weight of the whole row.
template <class Source, class WeighRow>
JAX_SAMPLE_INLINE bool bracket_from_values(Block& block, Cluster& cluster,
                                           const Reader<Source>& reader, float share,
                                           const Scale<float>& scale, WeighRow weigh_row,
                                           Bracket<float>& bracket) {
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
  reader.for_each_packet([&](const auto& logits, uint32_t) {
#pragma unroll
    for (const float logit : logits) {
      histogram.count(min((__float_as_uint(logit) - top) * direction >> 16, Bins::bins()));
    }
  });
  const uint32_t count = histogram.template total<uint32_t>(cluster);

  const Weight whole_row = scale.weight(beyond) ? weigh_row() : 0;
  const Weight each = scale.weight(value_of(thread_number()));
  const RunningSum<Weight> weight = block.running_sum(count * each);
  const Weight threshold = share_of(share, max(whole_row, weight.total));
  if (weight.total < threshold) return false;

  struct Found {
    Weight weight_before;
    uint32_t count_before, ties_kept, bin;
  } found = {weight.through_mine - count * each, block.running_sum(count).through_mine - count, 0,
             thread_number()};
  const bool holds_cut = found.weight_before < threshold && threshold <= weight.through_mine;
  if (holds_cut) found.ties_kept = (threshold - found.weight_before - 1) / each + 1;
  found = block.broadcast(holds_cut, found);

  const float tied = value_of(found.bin);
  bracket = {{Order<float>::at_least(tied), Order<float>::at_most(tied)},
             Order<float>::at_most(tied) + 1,
             {found.weight_before, found.count_before},
             {found.ties_kept * scale.weight(tied), found.ties_kept}};
  return true;
}

}  // namespace jax_sample::cuda
