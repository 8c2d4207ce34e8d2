// The batch's shape, and where a row is in an operand that is shared along some of its axes.
#pragma once

#include "core/portable.h"

namespace jax_sample {

// Bit i stands for batch axis i, counted from the last one, and leaving out axes of size 1.
using AxisSet = uint32_t;

struct Batch {
  static constexpr int kMaxAxes = 31;  // enough, as rows < 2^31

  uint32_t rows = 1;
  AxisSet all_axes = 0;
  uint32_t sizes[kMaxAxes] = {};

  // Whether an array with these axes has one row for all of the batch, or one for each of its rows.
  JAX_SAMPLE_INLINE bool is_flat(AxisSet axes) const { return axes == 0 || axes == all_axes; }

  // A row's place in an array that has only the given axes. A caller that knows the array to be
  // flat says so with `kFlat`, which leaves no branch.
  template <bool kFlat = false>
  JAX_SAMPLE_INLINE uint64_t place(uint32_t row, AxisSet axes) const {
    if (kFlat || __builtin_expect(is_flat(axes), true)) return axes ? row : 0;
    uint32_t place = 0, stride = 1;
    for (int axis = 0; axes; ++axis, axes >>= 1) {
      if (axes & 1) {
        place += row % sizes[axis] * stride;
        stride *= sizes[axis];
      }
      row /= sizes[axis];
    }
    return place;
  }

  // The first row that has this place in such an array.
  JAX_SAMPLE_INLINE uint32_t first_row_at(uint32_t place, AxisSet axes) const {
    uint32_t row = 0, stride = 1;
    for (int axis = 0; axes; stride *= sizes[axis++], axes >>= 1) {
      if (axes & 1) row += place % sizes[axis] * stride, place /= sizes[axis];
    }
    return row;
  }

  // How many rows such an array has.
  int64_t rows_in(AxisSet axes) const {
    int64_t count = rows != 0;
    for (int axis = 0; axes && count; ++axis, axes >>= 1) count *= axes & 1 ? sizes[axis] : 1;
    return count;
  }
};

}  // namespace jax_sample
