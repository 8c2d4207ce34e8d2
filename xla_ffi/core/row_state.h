// What all of a row's threads know, and must still know after the next pass.
//
// The cluster kernel keeps it in shared memory, because it has no registers to spare; see
// cuda/cluster/row_state.cuh. All other code uses PlainRowState.
#pragma once

#include "core/sorted_row.h"

namespace jax_sample {

template <class Value>
struct RowState {
  // These belong to Rule.
  Scale<Value> filter;
  Prefix<Value> kept;
  SortKeyOf<Value> top_k_cut, surely_kept;

  // These belong to StreamedRow.
  Draw draw;
  SortKeyOf<float> draw_cut;
  Window<float> draw_window;      // the tokens of the draw's current round
  WeightAndCount before_bracket;  // the tokens that rank before top-p's bracket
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
