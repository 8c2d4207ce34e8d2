// The reductions over a short row. All of the row's lanes call each together, and get its result.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/short/lane_logits.cuh"

namespace jax_sample::cuda {

class ShortPasses {
 public:
  using SortKey = SortKeyOf<float>;

  // A row of several tiles has a whole warp, so a tile is this many of each lane's octets.
  static constexpr int32_t kTileOctets = kTileTokens / kOctet / kWarp;
  static_assert(kTileOctets == ShortLayout::kUsualOctets);

  JAX_SAMPLE_INLINE ShortPasses(const Problem& problem, uint32_t number, ShortLayout layout,
                                float4* shared)
      : lanes(layout.log2_lanes), logits(problem, number, layout, lanes, shared) {}

  JAX_SAMPLE_INLINE Octets tile_from(int32_t first) const {
    return {first, min(first + kTileOctets, logits.all().end)};
  }

  // NaN if any logit is.
  JAX_SAMPLE_INLINE float maximum(Octets octets) const {
    float own = -kInfinity;
    logits.for_each(octets, [&](float logit, int32_t) { own = max_or_nan(own, logit); });
    return lanes.butterfly(own, [](float a, float b) { return max_or_nan(a, b); });
  }

  // Calls visit(logit, token) for this lane's share of the tokens that `cut` keeps.
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_kept(Octets octets, SortKey cut, Visit visit) const {
    const float least = Order<float>::value(cut);
    logits.for_each_marked(
        octets, [&](float logit) { return logit >= least; },
        [&](float logit, int32_t token) {
          if (logit > least || token <= Order<float>::index(cut)) visit(logit, token);
        });
  }

  JAX_SAMPLE_INLINE WeightAndCount sum(Octets octets, SortKey cut,
                                       const Scale<float>& scale) const {
    Weight weight = 0;
    uint32_t count = 0;
    for_each_kept(octets, cut,
                  [&](float logit, int32_t) { weight += scale.weight(logit), ++count; });
    return {lanes.reduce<Sum>(weight), lanes.reduce<Sum>(count)};
  }

  // The first token, in order of index, at which the running sum of measure(logit, token) exceeds
  // `target`. There must be one.
  template <class T, class Measure>
  JAX_SAMPLE_INLINE int32_t first_exceeding(Octets octets, T target, Measure measure) const {
#pragma unroll 1
    for (int32_t octet = octets.first;; ++octet) {
      T through[kOctet], mine = 0;
      int32_t first;
      logits.for_each_in(octet, [&](float logit, int32_t token, int at) {
        through[at] = mine += measure(logit, token), first = token - at;
      });
      const RunningSum<T> running = lanes.running_sum(mine);
      if (target >= running.total && octet + 1 < octets.end) {
        target -= running.total;
        continue;
      }
      const T before = running.through_mine - mine;
      uint32_t token = first;
#pragma unroll
      for (const T sum : through) token += sum <= target - before;
      return lanes.reduce<Max>(before <= target ? token : 0);
    }
  }

  // One tile's part of the softmax, with the bits that common/softmax.cuh gives it, but no count.
  //
  // That file adds up a tile as 32 columns, each of every 32nd octet, and then adds neighbouring
  // columns in a binary tree. Here the lanes hold neighbouring columns, and so make the tree's
  // lower levels. With fewer than 32 lanes there are up to four such trees, which then make the
  // upper levels. Tokens past the row's end weigh exactly 0, so leaving them out changes nothing.
  template <bool kSurprisal>
  JAX_SAMPLE_INLINE SoftmaxPartial softmax_partial(Octets tile, float maximum,
                                                   float temperature) const {
    const TileScale scale(maximum, temperature);
    const int32_t trees = kWarp >> logits.log2_lanes(), end = min(tile.first + trees, tile.end);
    const auto add = [](TileSums a, TileSums b) {
      return TileSums{__fadd_rn(a.total, b.total),
                      kSurprisal ? __fadd_rn(a.surprisal, b.surprisal) : 0};
    };
    TileSums first_pair = {}, second_pair = {};
#pragma unroll 1
    for (int32_t first = tile.first; first < end; ++first) {
      TileSums runs[2] = {};
#pragma unroll 1
      for (int32_t octet = first; octet < tile.end; octet += trees) {
        logits.for_each_in(octet, [&](float logit, int32_t, int at) {
          scale.add<kSurprisal>(logit, runs[at / 4].total, runs[at / 4].surprisal);
        });
      }
      TileSums tree = add(runs[0], runs[1]);
      if constexpr (kSurprisal) {
        tree = lanes.butterfly(tree, add);
      } else {
        tree.total = lanes.butterfly(tree.total, [](float a, float b) { return __fadd_rn(a, b); });
      }
      if (first - tile.first < 2) {
        first_pair = add(first_pair, tree);
      } else {
        second_pair = add(second_pair, tree);
      }
    }
    const TileSums sums = add(first_pair, second_pair);
    return {maximum, sums.total, sums.surprisal, 1};
  }

  const Lanes lanes;
  const LaneLogits logits;

 private:
  struct TileSums {
    float total, surprisal;
  };
};

}  // namespace jax_sample::cuda
