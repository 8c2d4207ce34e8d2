// The rule's view of a row that CUB has sorted.
#pragma once

#include "core/problem.h"
#include "core/row_state.h"
#include "cuda/common/collectives.cuh"

namespace jax_sample::cuda {

// Reads any logit type, so that the pipeline is compiled once for each type of Value.
template <class Value>
struct AnyLogits {
  const Problem& problem;
  uint32_t row;

  JAX_SAMPLE_INLINE Value at(uint32_t token) const {
    if constexpr (Order<Value>::kWide) return problem.logits_of<LogitSource<double>>(row).at(token);
    if (problem.type == LogitType::kFloat16)
      return problem.logits_of<LogitSource<Float16>>(row).at(token);
    if (problem.type == LogitType::kBFloat16)
      return problem.logits_of<LogitSource<BFloat16>>(row).at(token);
    return problem.logits_of<LogitSource<float>>(row).at(token);
  }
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
      : list_(list), sorted_(list, block, temperature) {}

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
  JAX_SAMPLE_INLINE void list_first(int32_t count, const Scale<Value>&, Emit emit) {
    sorted_.list_first(count, emit);
  }

 private:
  WholeList<Value> list_;
  Sorted sorted_;
  PlainRowState<Value> state_;
};

}  // namespace jax_sample::cuda
