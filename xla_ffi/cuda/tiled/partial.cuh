// What the tiled route's first kernel leaves in the workspace for its second.
#pragma once

#include "core/tile_workspace.h"
#include "cuda/common/approx_argmax.cuh"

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
  DrawPartial* draws;
  uint32_t tiles;        // in a row
  uint32_t block_tiles;  // for each block of the first kernel

  JAX_SAMPLE_INLINE DrawPartial* draws_of(uint32_t row) const {
    return draws + uint64_t(row) * tiles;
  }
};

}  // namespace jax_sample::cuda
