// The rule's view of a row that CUB has sorted.
#pragma once

#include "core/any_logits.h"
#include "core/row_state.h"
#include "cuda/common/cdf.cuh"
#include "cuda/common/packet.cuh"

namespace jax_sample::cuda {

// A lane's share of a tile for common/softmax.cuh, read token by token.
struct AnyTile {
  static constexpr int kConsecutive = 8;

  static JAX_SAMPLE_INLINE AnyTile by_index(const AnyLogits<float>& row, uint32_t number) {
    AnyTile tile;
#pragma unroll 1
    for (int at = 0; at < 32; ++at) {
      const uint32_t token = number * kTileTokens +
                             (at / kConsecutive * kWarp + warp_lane()) * kConsecutive +
                             at % kConsecutive;
      tile.logits[at] = row.has(token) ? row.at(token) : -kInfinity;
    }
    return tile;
  }

  JAX_SAMPLE_INLINE float value(int at) const { return logits[at]; }

  JAX_SAMPLE_INLINE float maximum() const {
    float maximum = -kInfinity;
    for (const float logit : logits) maximum = max_or_nan(maximum, logit);
    return warp_max(maximum);
  }

  JAX_SAMPLE_INLINE uint32_t marks(float least) const {
    uint32_t marks = 0;
    for (int at = 0; at < 32; ++at) marks |= uint32_t(logits[at] >= least) << at;
    return marks;
  }

  float logits[32];
};

template <class Value>
struct WholeList {
  AnyLogits<Value> logits;
  const uint32_t* indices;  // counted from the chunk's start
  const Weight* running_weights;
  uint32_t first_index;
  // The scan runs on across rows and may wrap around. Differences are exact all the same.
  Weight before;
  int32_t size;

  JAX_SAMPLE_INLINE int32_t token(int32_t at) const { return indices[at] - first_index; }
  JAX_SAMPLE_INLINE Weight cumulative(int32_t at) const { return running_weights[at] - before; }

  JAX_SAMPLE_INLINE SortKeyOf<Value> sort_key(int32_t at) const {
    return Order<Value>::sort_key(logits.at(token(at)), token(at));
  }
};

template <class ValueType>
class WholeSortedRow {
 public:
  using Value = ValueType;
  using Sorted = SortedRow<Value, WholeList<Value>, Block>;
  static constexpr bool kSelects = true;

  JAX_SAMPLE_INLINE WholeSortedRow(WholeList<Value> list, Block& block, float temperature)
      : list_(list), block_(block), sorted_(list, block, temperature) {}

  JAX_SAMPLE_INLINE uint32_t lane() const { return threadIdx.x; }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return blockDim.x; }
  JAX_SAMPLE_INLINE Value at(int32_t token) const { return list_.logits.at(token); }
  JAX_SAMPLE_INLINE PlainRowState<Value>& state() { return state_; }
  JAX_SAMPLE_INLINE Value maximum() const { return at(list_.token(0)); }  // a NaN sorts first
  JAX_SAMPLE_INLINE SortKeyOf<Value> first() const { return list_.sort_key(0); }

  template <class Then>
  JAX_SAMPLE_INLINE auto with_top_k(int32_t top_k, const Scale<Value>& scale, bool, Then then) {
    return then(sorted_, max(top_k ? sorted_.nth(top_k) : 0, scale.finite_cut()));
  }

  JAX_SAMPLE_INLINE NestedSums nested_sums(SortKeyOf<Value> outer, SortKeyOf<Value> inner,
                                           const Scale<Value>& scale) {
    const auto sum = [&](SortKeyOf<Value> cut) {
      return cut == Order<Value>::kNothing ? WeightAndCount{} : sorted_.sum(cut, scale);
    };
    return {sum(outer).weight, sum(inner)};
  }

  template <class Emit>
  JAX_SAMPLE_INLINE void list_first(int32_t count, ListOrder, const Scale<Value>&, Emit emit) {
    sorted_.list_first(count, emit);
  }

  JAX_SAMPLE_INLINE SoftmaxSums softmax_sums(const Scale<float>& scale, SoftmaxExtras extras) {
    SoftmaxSums own = {};
    for_each_tile(scale, extras, {0, indexed_tiles(list_.size)},
                  [&](uint32_t, SoftmaxSums tile) { own = own + tile; });
    return block_.reduce<Sum>(warp_lane() == 0 ? own : SoftmaxSums{});
  }

  JAX_SAMPLE_INLINE Weight surprisal(SortKeyOf<float> cut, const Scale<float>& scale) {
    Weight own = 0;
    sorted_.for_each_kept(
        cut, [&](SortKeyOf<float> key) { own += scale.surprisal(Order<float>::value(key)); });
    return block_.reduce<Sum>(own);
  }

  JAX_SAMPLE_INLINE uint32_t count_kept(SortKeyOf<float> cut) { return sorted_.count_kept(cut); }

  JAX_SAMPLE_INLINE int32_t invert_cdf(const Cdf& cdf, uint64_t u) {
    __shared__ unsigned long long weights[kMaxBlockThreads];
    return cuda::invert_cdf(block_, list_.logits, cdf, u, [&](const TileBins& bins) -> Weight {
      weights[lane()] = 0;
      __syncthreads();
      if (cdf.keeps_all) {
        for_each_tile(cdf.scale, {}, bins, [&](uint32_t tile, SoftmaxSums sums) {
          if (warp_lane() == 0) atomicAdd(weights + bins.bin_of(tile), sums.total);
        });
      } else {
        sorted_.for_each_kept(cdf.cut, [&](SortKeyOf<float> key) {
          const uint32_t tile = Order<float>::index(key) / kTileTokens;
          if (bins.contains(tile))
            atomicAdd(weights + bins.bin_of(tile), cdf.scale.weight(Order<float>::value(key)));
        });
      }
      __syncthreads();
      return weights[lane()];
    });
  }

 private:
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_tile(const Scale<float>& scale, SoftmaxExtras extras,
                                       const TileBins& tiles, Visit visit) const {
    for_each_softmax_tile<AnyTile>(list_.logits, scale, extras, tiles.first, tiles.end,
                                   lane() / kWarp, lanes() / kWarp, visit);
  }

  WholeList<Value> list_;
  Block& block_;
  Sorted sorted_;
  PlainRowState<Value> state_;
};

}  // namespace jax_sample::cuda
