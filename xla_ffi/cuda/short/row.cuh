// The Rule's view of a short row. core/streamed_row.h and core/sorted_row.h describe the methods.
#pragma once

#include "core/row_state.h"
#include "cuda/common/approx_argmax.cuh"
#include "cuda/common/cdf.cuh"
#include "cuda/short/select.cuh"

namespace jax_sample::cuda {

class ShortRow {
 public:
  using Value = float;
  using SortKey = SortKeyOf<float>;
  // Exact cuts are cheap here, so the Rule may use the row as it would a sorted list.
  static constexpr bool kSelects = true, kSorted = true;

  JAX_SAMPLE_INLINE ShortRow(const Problem& problem, uint32_t number, ShortLayout layout,
                             float4* shared)
      : passes_(problem, number, layout, shared),
        size_(problem.vocab.size),
        maximum_(passes_.maximum(all())) {}

  JAX_SAMPLE_INLINE uint32_t lane() const { return passes_.lanes.lane(); }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return passes_.lanes.count(); }
  JAX_SAMPLE_INLINE float at(int32_t token) const { return passes_.logits.at(token); }
  JAX_SAMPLE_INLINE PlainRowState<float>& state() { return state_; }
  JAX_SAMPLE_INLINE float maximum() const { return maximum_; }

  JAX_SAMPLE_INLINE SortKey first() const {
    uint32_t own = kLastIndex;
    passes_.logits.for_each(all(), [&](float logit, uint32_t token) {
      if (logit == maximum_) own = min(own, token);
    });
    return Order<float>::sort_key(maximum_, passes_.lanes.reduce<Min>(own));
  }

  template <class Then>
  JAX_SAMPLE_INLINE auto with_top_k(int32_t top_k, const Scale<float>& scale, bool /*last_use*/,
                                    Then then) {
    const SortKey nth = top_k ? select</*kCounts=*/true>(passes_, -kInfinity, scale, top_k) : 0;
    return then(*this, max(nth, scale.finite_cut()));
  }

  JAX_SAMPLE_INLINE Prefix<float> prefix_holding(double share, SortKey cut,
                                                 const Scale<float>& scale) const {
    const Weight threshold = share_of(share, sum(cut, scale).weight);
    return {select</*kCounts=*/false>(passes_, Order<float>::value(cut), scale, threshold)};
  }

  JAX_SAMPLE_INLINE WeightAndCount sum(SortKey cut, const Scale<float>& scale) const {
    return cut == Order<float>::kNothing ? WeightAndCount{} : passes_.sum(all(), cut, scale);
  }

  JAX_SAMPLE_INLINE NestedSums nested_sums(SortKey outer, SortKey inner,
                                           const Scale<float>& scale) const {
    return {sum(outer, scale).weight, sum(inner, scale)};
  }

  JAX_SAMPLE_INLINE Weight surprisal(SortKey cut, const Scale<float>& scale) const {
    Weight own = 0;
    passes_.for_each_kept(all(), cut, [&](float logit, int32_t) { own += scale.surprisal(logit); });
    return passes_.lanes.reduce<Sum>(own);
  }

  JAX_SAMPLE_INLINE uint32_t count_kept(SortKey cut) const {
    const float least = Order<float>::value(cut);
    uint32_t own = 0;
    passes_.logits.for_each(all(), [&](float logit, int32_t token) {
      if (logit > least || (logit == least && token <= Order<float>::index(cut))) ++own;
    });
    return passes_.lanes.reduce<Sum>(own);
  }

  JAX_SAMPLE_INLINE SoftmaxSums softmax_sums(const Scale<float>& scale,
                                             SoftmaxExtras extras) const {
    SoftmaxSums sums = {};
    int32_t first = 0;
#pragma unroll 1
    do {
      sums = sums + tile_sums(passes_.tile_from(first), scale, extras.surprisal);
    } while ((first += ShortPasses::kTileOctets) < all().end);
    if (extras.count) sums.count = count_kept(scale.finite_cut());
    return sums;
  }

  JAX_SAMPLE_INLINE int32_t draw(SortKey cut, const Draw& draw) const {
    const ApproxBest approx = passes_.lanes.butterfly(
        own_best(cut, draw), [](ApproxBest a, ApproxBest b) { return a.merge(b); });
    if (__builtin_expect(approx.is_certain(), true)) return approx.token;

    // The estimates were ambiguous, so exact scores decide. The best estimate errs by under 0.001.
    Candidate best = Order<float>::at_least(approx.estimate() * (1 / kLog2E) - 0.001f);
    passes_.for_each_kept(
        all(), cut, [&](float logit, int32_t token) { best = draw.consider(best, logit, token); });
    return Order<float>::index(passes_.lanes.reduce<Max>(best));
  }

  // This takes the steps of common/cdf.cuh, and so finds the same token.
  JAX_SAMPLE_INLINE int32_t invert_cdf(const Cdf& cdf, uint64_t u) const {
    // A row of several tiles has a whole warp, and each lane keeps the weight of one tile.
    Weight own = 0;
#pragma unroll 1
    for (int32_t first = 0; first < all().end; first += ShortPasses::kTileOctets) {
      const Octets tile = passes_.tile_from(first);
      const Weight weight = cdf.keeps_all ? tile_sums(tile, cdf.scale, false).total
                                          : passes_.sum(tile, cdf.cut, cdf.scale).weight;
      if (has_one_tile() || first == lane() * ShortPasses::kTileOctets) own = weight;
    }
    CdfBin bin = {own, __umul64hi(u, own), 0};
    if (!has_one_tile()) {
      const RunningSum<Weight> running = passes_.lanes.running_sum(own);
      const Weight target = __umul64hi(u, running.total);
      bin = {own, target - (running.through_mine - own), lane()};
      bin = passes_.lanes.butterfly(passes_here(target, own, running) ? bin : CdfBin{},
                                    [](CdfBin a, CdfBin b) { return a.weight ? a : b; });
    }
    const Octets tile = passes_.tile_from(bin.number * ShortPasses::kTileOctets);
    const Weight total = cdf.keeps_all ? passes_.sum(tile, cdf.cut, cdf.scale).weight : bin.weight;
    return passes_.first_exceeding(
        tile, target_at(bin.share(), total),
        [&](float logit, int32_t token) { return cdf.weight(logit, token); });
  }

  // Each token takes a pass, which finds the first of those after the last one.
  template <class Emit>
  JAX_SAMPLE_INLINE void list_first(int32_t count, ListOrder, const Scale<float>&,
                                    Emit emit) const {
    float last_logit = kInfinity;
    int32_t last_token = -1;
#pragma unroll 1
    for (int32_t position = 0; position < count; ++position) {
      float best_logit = kNaN;  // so that even -inf replaces it
      int32_t best_token = -1;
      passes_.logits.for_each(all(), [&](float logit, int32_t token) {
        const bool later = (logit < last_logit) | ((logit == last_logit) & (token > last_token));
        const bool better = later & !(logit <= best_logit);
        best_logit = better ? logit : best_logit, best_token = better ? token : best_token;
      });
      const SortKey key = passes_.lanes.reduce<Max>(
          best_token < 0 ? 0 : Order<float>::sort_key(best_logit, best_token));
      if (lane() == 0) emit(position, key);
      last_logit = Order<float>::value(key), last_token = Order<float>::index(key);
    }
  }

 private:
  JAX_SAMPLE_INLINE Octets all() const { return passes_.logits.all(); }
  JAX_SAMPLE_INLINE bool has_one_tile() const { return all().end <= ShortPasses::kTileOctets; }

  // The best estimate among this lane's share of the tokens that `cut` keeps.
  JAX_SAMPLE_INLINE ApproxBest own_best(SortKey cut, const Draw& draw) const {
    // With no filter and little padding, it is quicker to hash every token, eight side by side.
    const bool mostly_tokens = 4 * size_ > 3 * kOctet * all().end * lanes();
    if (cut == draw.scale.finite_cut() && mostly_tokens && !draw.noise.is_high()) {
      const Noise noise = draw.noise.as_low();
      ApproxArgmax argmax(noise);
      passes_.logits.for_each(all(), [&](float logit, uint32_t token) {
        argmax.consider(draw.scale.log2_weight(logit), token, noise.bits(token));
      });
      return argmax.best();
    }
    ApproxArgmax argmax(draw.noise);
    passes_.for_each_kept(all(), cut, [&](float logit, uint32_t token) {
      argmax.consider(draw.scale.log2_weight(logit), token, draw.noise.bits(token));
    });
    return argmax.best();
  }

  JAX_SAMPLE_INLINE SoftmaxSums tile_sums(Octets tile, const Scale<float>& scale,
                                          bool with_surprisal) const {
    const float maximum = has_one_tile() ? maximum_ : passes_.maximum(tile);
    const SoftmaxPartial partial =
        with_surprisal ? passes_.softmax_partial<true>(tile, maximum, scale.temperature)
                       : passes_.softmax_partial<false>(tile, maximum, scale.temperature);
    return partial.on_scale(scale);
  }

  const ShortPasses passes_;
  const uint32_t size_;
  const float maximum_;
  PlainRowState<float> state_;
};

}  // namespace jax_sample::cuda
