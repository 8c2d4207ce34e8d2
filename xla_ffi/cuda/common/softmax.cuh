// The softmax of a whole row, from one read of it.
//
// Each tile is weighed against its own maximum, so it needs nothing from the rest of the row. Its
// float32 sum would depend on the order of its terms, so tiles are fixed by token index, and the
// order within one is the same in every kernel and for every stored type. The tiles' sums then
// become fixed point on the row's scale, where any order gives the same total. That is why a
// log-probability has the same bits on every route and in any batch.
#pragma once

#include "core/tile_workspace.h"
#include "core/weights.h"
#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

// SoftmaxSums for one tile, with a weight of 1 for the tile's own maximum.
struct alignas(kBytesPerTile) SoftmaxPartial {
  float maximum;  // NaN if any logit is
  float total, surprisal;
  uint32_t count;

  JAX_SAMPLE_INLINE SoftmaxSums on_scale(const Scale<float>& row) const {
    const uint32_t finite = maximum >= Order<float>::value(row.finite_cut()) ? count : 0;
    // A cdf draw must not choose a tile in which every token's own weight rounds to 0.
    if (!finite || row.weight(maximum) == 0) return {0, 0, finite};
    const float exponent = row.log2_weight(maximum), factor = fast_exp2(exponent) * row.unit;
    return {round_weight(total * factor), round_weight(fmaf(total, -exponent, surprisal) * factor),
            finite};
  }
};

// Adds up a warp's two sums a lane, in the same order for both ways that lanes hold tokens. Number
// the tile's runs of four tokens 0 to 255. A lane has already summed over bits 6 and 7 of that
// number. Bits 0 to 5 follow in turn: with 8 consecutive tokens a lane, bit 0 tells its two sums
// apart, and with 4, bit 5 does.
template <int kConsecutive>
JAX_SAMPLE_INLINE float add_in_fixed_order(const float (&sums)[2]) {
  const auto add = [](float a, float b) { return __fadd_rn(a, b); };
  if constexpr (kConsecutive == 8) return warp_butterfly(add(sums[0], sums[1]), add);
  return add(warp_butterfly(sums[0], add), warp_butterfly(sums[1], add));
}

// Weighs tokens against their tile's maximum. The explicit roundings keep the compiler from fusing
// operations differently in each kernel.
class TileScale {
 public:
  JAX_SAMPLE_INLINE TileScale(float maximum, float temperature) : scale_(maximum, temperature, 1) {
    offset_ = -__fmul_rn(maximum, scale_.shrink);
  }

  template <bool kSurprisal>
  JAX_SAMPLE_INLINE void add(float logit, float& total, float& surprisal) const {
    // This is Scale::log2_weight. The minimum turns inf - inf, which is a maximum too, into 0.
    const float exponent = fminf(__fmul_rn(fmaf(logit, scale_.shrink, offset_), scale_.rate), 0);
    const float weight = fast_exp2(exponent);
    total = __fadd_rn(total, weight);
    if (kSurprisal) surprisal = fmaf(weight, -fmaxf(exponent, -FLT_MAX), surprisal);
  }

 private:
  const Scale<float> scale_;
  float offset_;
};

// `Tile` is a lane's 32 tokens of a tile, like WarpTile: it has kConsecutive, value(i) and marks.
template <bool kSurprisal, class Tile>
JAX_SAMPLE_INLINE void sum_weights(const Tile& tile, float temperature, SoftmaxPartial& partial) {
  const TileScale scale(partial.maximum, temperature);
  float totals[2] = {}, surprisals[2] = {};
#pragma unroll
  for (int at = 0; at < 32; ++at) {
    scale.add<kSurprisal>(tile.value(at), totals[at / 4 % 2], surprisals[at / 4 % 2]);
  }
  partial.total = add_in_fixed_order<Tile::kConsecutive>(totals);
  if (kSurprisal) partial.surprisal = add_in_fixed_order<Tile::kConsecutive>(surprisals);
}

// All lanes get the result. `maximum` is the tile's. A count that is not wanted is 0 or 1.
template <class Tile>
JAX_SAMPLE_INLINE SoftmaxPartial softmax_partial(const Tile& tile, float maximum, float temperature,
                                                 SoftmaxExtras wanted) {
  SoftmaxPartial partial = {maximum};
  if (!(maximum > -kInfinity)) return partial;
  wanted.surprisal ? sum_weights<true>(tile, temperature, partial)
                   : sum_weights<false>(tile, temperature, partial);
  const uint32_t finite =
      wanted.count ? tile.marks(maximum < kInfinity ? -FLT_MAX : maximum) : warp_lane() == 0;
  partial.count = warp_reduce<Sum>(uint32_t(__popc(finite)));
  return partial;
}

JAX_SAMPLE_INLINE uint32_t indexed_tiles(int32_t vocab) { return (vocab - 1) / kTileTokens + 1; }

// Warp number `warp` of `warps` calls visit(tile's number, its sums) for its share of the tiles
// from `first` up to `end`. They go backwards, because what was read last is likeliest to be cached
// still.
template <class Tile, class Source, class Visit>
JAX_SAMPLE_INLINE void for_each_softmax_tile(const Source& row, const Scale<float>& scale,
                                             SoftmaxExtras wanted, int32_t first, int32_t end,
                                             uint32_t warp, uint32_t warps, Visit visit) {
#pragma unroll 1
  for (int32_t number = end - 1 - warp; number >= first; number -= warps) {
    const Tile tile = Tile::by_index(row, number);
    visit(number, softmax_partial(tile, tile.maximum(), scale.temperature, wanted).on_scale(scale));
  }
}

}  // namespace jax_sample::cuda
