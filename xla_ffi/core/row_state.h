// What a row's threads all know, and must still know after the next pass.
//
// The fused kernel keeps it in shared memory (cuda/cluster/row_state.cuh). Everything else uses
// this one.
#pragma once

#include "core/sorted_row.h"

namespace jax_sample {

// The weight of a whole row at some temperature.
struct WholeWeight {
  Weight weight;
  float temperature;
};

template <class Value>
struct RowState {
  Scale<Value> filter;
  Prefix<Value> kept;
  Draw draw;
  SortKeyOf<Value> top_k_cut, surely_kept;
  Window<float> round;   // of the draw
  WeightAndCount ahead;  // of top-p's bracket
  WholeWeight whole;     // which top-p and the log-probabilities often both need
};

template <class Value>
class PlainRowState {
 public:
  JAX_SAMPLE_INLINE const RowState<Value>* operator->() const { return &values_; }

  template <class Change>
  JAX_SAMPLE_INLINE void write(Change change) {
    change(values_);
  }

 private:
  RowState<Value> values_;
};

}  // namespace jax_sample
