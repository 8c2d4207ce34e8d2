// What the tiled routes' first kernels leave in the workspaces for their second.
#pragma once

#include "core/problem.h"
#include "cuda/common/approx_argmax.cuh"
#include "cuda/common/softmax.cuh"

namespace jax_sample::cuda {

// The outcome of the Gumbel draw within one tile.
struct alignas(kBytesPerTile) DrawPartial {
  ApproxBest best;  // no token of the tile that can win the row is clearly better
  float maximum;    // NaN if any logit is
  // The logit of the best token, which min-p may yet drop. It is +inf if there is no min-p, and
  // -inf if the best token is not known.
  float best_logit;
};

struct TileGrid {
  union {
    DrawPartial* draws;    // of a Gumbel draw
    SoftmaxPartial* cdfs;  // of a cdf draw, at the draw's temperature
  };
  SoftmaxPartial* softmaxes;  // for the other results, at their temperature; null if there are none
  uint32_t rows, tiles;       // the logits' rows, and the tiles in each
  uint32_t block_tiles;       // for each block of a Gumbel draw's first kernel
  bool flat;                  // see is_flat

  // Calls function(kFlat as a type). These kernels can be over in a microsecond, and one branch
  // here spares them a long jump for each operand that they look up.
  template <class Function>
  JAX_SAMPLE_INLINE void with_layout(Function function) const {
    __builtin_expect(flat, true) ? function(std::true_type{}) : function(std::false_type{});
  }

  template <class Partial>
  JAX_SAMPLE_INLINE Partial* row_of(Partial* partials, uint32_t row) const {
    return partials + uint64_t(row) * tiles;
  }
};

// Where a row's tile 0 starts in a Gumbel draw. A softmax needs tiles that are fixed by token
// index. A token alone takes tiles on 16-byte boundaries, which load faster, so its first may start
// up to 7 tokens before the row.
template <Task kTask, class Source>
JAX_SAMPLE_INLINE int32_t tile_origin(const Source& row) {
  const uint32_t address = reinterpret_cast<uintptr_t>(row.data);
  return kTask == Task::kSample ? -(address % 16 / uint32_t(sizeof(*row.data))) : 0;
}

}  // namespace jax_sample::cuda
