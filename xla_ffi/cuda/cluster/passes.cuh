// The passes that StreamedRow asks for, on a cluster. Every block ends each with the same answer,
// and keeps its own copy of the short list.
#pragma once

#include "core/streamed_row.h"
#include "cuda/cluster/bounds.cuh"
#include "cuda/cluster/draw_in_one_pass.cuh"
#include "cuda/cluster/draw_in_window.cuh"
#include "cuda/cluster/list_sort.cuh"
#include "cuda/cluster/row_state.cuh"
#include "cuda/cluster/tie_counts.cuh"
#include "cuda/cluster/value_histogram.cuh"
#include "cuda/cluster/weight_sums.cuh"
#include "cuda/common/cdf.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/tuning.h"

namespace jax_sample::cuda {

struct StaticShared {
  ReduceStorage warps;
  ClusterStorage blocks;
  uint32_t gathered;
};

JAX_SAMPLE_INLINE StaticShared& static_shared() {
  __shared__ StaticShared shared;
  return shared;
}

// With `kSharesColdPasses`, two passes that are seldom run but often named become functions of
// their own. A kernel then compiles a quarter faster, and runs up to a tenth slower.
template <class Source, bool kSharesColdPasses>
class Passes {
 public:
  using Value = typename Source::Value;
  using SortKey = SortKeyOf<Value>;
  using StateStorage = WarpRowState<Value>;

  JAX_SAMPLE_INLINE Passes(Source logits, Block& block) : reader_(logits), block_(block) {}

  JAX_SAMPLE_INLINE uint32_t lane() const { return reader_.lane(); }
  JAX_SAMPLE_INLINE uint32_t lanes() const { return Cluster::lanes(); }
  JAX_SAMPLE_INLINE uint32_t list_capacity() const { return blockDim.x; }
  JAX_SAMPLE_INLINE int bin_bits() const { return Histogram<SortKey>::bin_bits(); }
  JAX_SAMPLE_INLINE bool writes_lists() const { return Cluster::block_rank() == 0; }
  JAX_SAMPLE_INLINE Value at(int32_t token) const { return reader_.at(token); }

  JAX_SAMPLE_INLINE bool pruning_pays() const {
    return reader_.size() > tuning::kTokensForSecondRound * Cluster::blocks();
  }

  JAX_SAMPLE_INLINE void prefetch() const { reader_.prefetch(); }

  JAX_SAMPLE_INLINE FirstPass<Value> scan() {
    thread_max_ = reader_.scan_maxima();
    cluster_.join();
    return {
        Order<Value>::value_of_bits(cluster_.reduce<Max>(Order<Value>::bits_or_nan(thread_max_)))};
  }

  JAX_SAMPLE_INLINE FirstPass<Value> draw_in_one_pass(const Noise& noise, float temperature) {
    cluster_.join();  // Joining empties L1, so the prefetch is repeated.
    prefetch();
    return cuda::draw_in_one_pass(cluster_, reader_, noise, temperature, thread_max_);
  }

  JAX_SAMPLE_INLINE SortKey first(Value maximum) {
    uint32_t first = kLastIndex;
    for_each_in(reader_.for_a_pass(), {Order<Value>::at_least(maximum), Order<Value>::kNothing},
                [&](Value, uint32_t token, SortKey) { first = min(first, token); });
    return Order<Value>::sort_key(maximum, cluster_.reduce<Min>(first));
  }

  JAX_SAMPLE_INLINE SortKey bound_for_count(Value maximum, int32_t count) {
    return Order<Value>::at_least(
        bound_from_maxima(block_, cluster_, reader_.for_a_pass(), thread_max_, maximum, count));
  }

  JAX_SAMPLE_INLINE Window<float> window_for_count(float maximum, int32_t count) {
    return window_from_counts(block_, cluster_, reader_.for_a_pass(), maximum, count);
  }

  // Blocks that share a row go over it twice: first each counts its tokens, to learn where they go.
  template <class Emit>
  JAX_SAMPLE_INLINE int32_t list(Window<float> window, uint32_t position, Emit emit) {
    uint32_t total = 0;
#pragma unroll 1
    for (bool counts = Cluster::is_shared();; counts = false) {
      __syncthreads();
      if (thread_number() == 0) shared_.gathered = 0;
      __syncthreads();
      for_each_in(reader_.for_a_pass(), window, [&](float, int32_t, SortKey key) {
        const uint32_t at = atomicAdd(&shared_.gathered, 1);
        if (!counts) emit(position + at, key);
      });
      __syncthreads();
      const uint32_t own = shared_.gathered;
      __syncthreads();
      if (!counts) return max(total, own);
      const RunningSum<uint32_t> running = cluster_.running_sum_of_blocks(own);
      position += running.through_mine - own, total = running.total;
    }
  }

  JAX_SAMPLE_INLINE Bracket<float> bracket(float share, const Scale<float>& scale,
                                           bool sums_wanted) {
    if constexpr (kCountsValues) {
      Bracket<float> exact;
      if (sums_wanted &&
          bracket_from_values(block_, cluster_, reader_.for_a_pass(), share, scale, exact))
        return exact;
    }
    return bracket_from_counts(block_, cluster_, reader_.for_a_pass(), share, scale);
  }

  JAX_SAMPLE_INLINE Gathered<Value> gather(Window<Value> window) {
    if (thread_number() == 0) shared_.gathered = 0;
    __syncthreads();
    SortKey* found = Cluster::is_shared() ? short_list() : unsorted();
    Window<Value> extent = {window.highest, window.lowest};
    for_each_in(reader_.for_a_pass(), window, [&](Value, int32_t, SortKey key) {
      const uint32_t position = atomicAdd(&shared_.gathered, 1);
      if (position < list_capacity()) found[position] = key;
      extent = {min(extent.lowest, key), max(extent.highest, key)};
    });
    __syncthreads();

    uint32_t total = shared_.gathered;
    if (Cluster::is_shared())
      total = cluster_.concatenate(found, total, unsorted(), list_capacity());
    if (total <= list_capacity()) return {total};
    return {total, {cluster_.reduce<Min>(extent.lowest), cluster_.reduce<Max>(extent.highest)}};
  }

  JAX_SAMPLE_INLINE void sort(uint32_t count, const Scale<Value>& scale, bool last_use) {
    sort_list(unsorted(), count, short_list());
    __syncthreads();

    // Ending the idle warps frees the SM for other rows. A row with several blocks means that the
    // chip has SMs to spare, and its blocks must all stay while others may still write to them.
    if (last_use && !Cluster::is_shared()) block_.shrink_to(count);
    const bool listed = thread_number() < count;
    const Weight weight =
        listed ? scale.weight(Order<Value>::value(short_list()[thread_number()])) : 0;
    running_weights()[thread_number()] = block_.running_sum(weight).through_mine;
    __syncthreads();
  }

  JAX_SAMPLE_INLINE SortedRow<Value, ShortList<Value>, Block> sorted(int32_t count,
                                                                     float temperature) {
    return {{short_list(), running_weights(), count}, block_, temperature};
  }

  JAX_SAMPLE_INLINE FoundBin find_bin(Window<Value> window, int shift,
                                      const Measure<Value>& measure, Weight target) {
    return cold([=](Passes& own) __attribute__((always_inline)) {
      return own.find_bin_here(window, shift, measure, target);
    });
  }

  JAX_SAMPLE_INLINE NestedSums nested_sums(SortKey outer, SortKey inner,
                                           const Scale<Value>& scale) {
    return cold([=](Passes& own) __attribute__((always_inline)) {
      return own.nested_sums_here(outer, inner, scale);
    });
  }

  JAX_SAMPLE_INLINE Candidate draw_in_window(const Window<float>& window, const Draw& draw,
                                             Candidate best) {
    return cuda::draw_in_window(cluster_, reader_, window, draw, best);
  }

  JAX_SAMPLE_INLINE SoftmaxSums softmax_sums(const Scale<float>& scale, SoftmaxExtras extras) {
    SoftmaxSums own = {};
    for_each_tile(scale, extras, {0, indexed_tiles(reader_.size())},
                  [&](uint32_t, SoftmaxSums tile) { own = own + tile; });
    if (warp_lane() != 0) own = {};
    reader_.for_a_pass().for_each_edit([&](float logit, int32_t token) {
      if (Order<float>::sort_key(logit, token) < scale.finite_cut()) return;
      own = own + SoftmaxSums{scale.weight(logit), scale.surprisal(logit), 1};
    });
    return cluster_.reduce<Sum>(own);
  }

  JAX_SAMPLE_INLINE Weight surprisal(SortKey cut, const Scale<float>& scale) {
    Weight own = 0;
    for_each_in(reader_.for_a_pass(), {cut, Order<float>::kNothing},
                [&](float logit, int32_t, SortKey) { own += scale.surprisal(logit); });
    return cluster_.reduce<Sum>(own);
  }

  JAX_SAMPLE_INLINE uint32_t count_kept(SortKey cut) {
    uint32_t own = 0;
    for_each_in(reader_.for_a_pass(), {cut, Order<float>::kNothing},
                [&](float, int32_t, SortKey) { ++own; });
    return cluster_.reduce<Sum>(own);
  }

  JAX_SAMPLE_INLINE int32_t invert_cdf(Cdf cdf, uint64_t u) {
    return cuda::invert_cdf(block_, reader_.source(), cdf, u, [&](const TileBins& bins) {
      Histogram<SortKey> histogram;
      Weight tied = 0;
      const auto add_token = [&](float logit, uint32_t token) {
        const uint32_t tile = token / kTileTokens;
        if (bins.contains(tile)) histogram.add(bins.bin_of(tile), cdf.scale.weight(logit));
      };
      if (cdf.keeps_all) {
        for_each_tile(cdf.scale, {}, bins, [&](uint32_t tile, SoftmaxSums sums) {
          if (warp_lane() == 0) histogram.add(bins.bin_of(tile), sums.total);
        });
        reader_.for_a_pass().for_each_edit(add_token);
      } else {
        // The same pass counts each bin's ties, which spares the passes that would find the cut.
        TieCounts ties(kCountsValues ? cdf.ties : 0, Order<float>::value(cdf.cut));
        for_each_in(reader_.for_a_pass(), {cdf.cut, Order<float>::kNothing},
                    [&](float logit, uint32_t token, SortKey) {
                      if (!ties.count(logit, bins.bin_of(token / kTileTokens)))
                        add_token(logit, token);
                    });
        tied = ties.settle(block_, cluster_, reader_.for_a_pass().source(), bins, cdf);
      }
      return tied + histogram.template total<Weight>(cluster_);
    });
  }

 private:
  static constexpr bool kCountsValues = std::is_same_v<Source, LogitSource<BFloat16>>;

  template <class Pass>
  JAX_SAMPLE_INLINE auto cold(Pass pass) {
    if constexpr (kSharesColdPasses) {
      const auto [result, turns] = run_apart(pass, reader_.source(), block_.turns());
      // The shuffle tells the compiler that all lanes agree.
      block_.turns() = __shfl_sync(kAllLanes, turns, 0);
      return result;
    } else {
      return pass(*this);
    }
  }

  // It takes values, since a reference to this object would move that from registers to memory.
  template <class Pass>
  static __device__ __noinline__ auto run_apart(Pass pass, Source logits, uint32_t turns) {
    Block block(static_shared().warps);
    block.turns() = turns;
    Passes own(logits, block);
    struct {
      decltype(pass(own)) result;
      uint32_t turns;
    } ended = {pass(own), block.turns()};
    return ended;
  }

  JAX_SAMPLE_INLINE FoundBin find_bin_here(Window<Value> window, int shift,
                                           const Measure<Value>& measure, Weight target) {
    Histogram<SortKey> histogram;
    for_each_in(reader_.for_a_pass(), window, [&](Value logit, int32_t, SortKey key) {
      const uint32_t bin = uint32_t((window.highest - key) >> shift);
      measure.counts ? histogram.count(bin) : histogram.add(bin, measure.of(logit));
    });
    const Weight mine = histogram.template total<Weight>(cluster_);
    const uint32_t last = uint32_t((window.highest - window.lowest) >> shift);
    const bool passed = block_.running_sum(mine).through_mine < target && thread_number() < last;
    return {block_.count(passed), block_.reduce<Sum>(passed ? mine : 0)};
  }

  JAX_SAMPLE_INLINE NestedSums nested_sums_here(SortKey outer, SortKey inner,
                                                const Scale<Value>& scale) {
    NestedSums own = {};
    if (outer == Order<Value>::at_least(Order<Value>::kLowestFinite)) {
      own = sum_whole_row(reader_.for_a_pass(), inner, scale);
    } else {
      for_each_in(reader_.for_a_pass(), {outer, Order<Value>::kNothing},
                  [&](Value logit, int32_t, SortKey key) {
                    const Weight weight = scale.weight(logit);
                    own.outer += weight;
                    if (key >= inner) own.inner = own.inner + WeightAndCount{weight, 1};
                  });
    }
    return cluster_.reduce<Sum>(own);
  }

  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_tile(const Scale<float>& scale, SoftmaxExtras extras,
                                       const TileBins& tiles, Visit visit) const {
    // The shuffle tells the compiler that all lanes agree.
    const uint32_t warp = __shfl_sync(kAllLanes, Cluster::warp(), 0);
    for_each_softmax_tile<WarpTile<Source>>(reader_.for_a_pass().source(), scale, extras,
                                            tiles.first, tiles.end, warp, lanes() / kWarp, visit);
  }

  static JAX_SAMPLE_INLINE SortKey* short_list() {
    return shared_array<SortKey>(SharedLayout<SortKey>::kList);
  }

  static JAX_SAMPLE_INLINE SortKey* unsorted() {
    return shared_array<SortKey>(SharedLayout<SortKey>::kUnsorted);
  }

  // In the place of the unsorted list, which the sort has finished with by then.
  static JAX_SAMPLE_INLINE Weight* running_weights() {
    return reinterpret_cast<Weight*>(unsorted());
  }

  Reader<Source> reader_;
  StaticShared& shared_ = static_shared();
  Block& block_;
  Cluster cluster_{block_, shared_.blocks};
  Value thread_max_;
};

}  // namespace jax_sample::cuda
