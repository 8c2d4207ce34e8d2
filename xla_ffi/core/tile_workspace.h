// A workspace of the tiled routes: a partial for each tile of each row. It needs no CUDA.
//
// Exported programs store the size, so it must never grow under the same FFI target name.
#pragma once

#include "core/portable.h"

namespace jax_sample {

constexpr int32_t kTileTokens = 1024, kBytesPerTile = 16;

// Some kernels start their tiles on 16-byte boundaries, up to 7 tokens before the row.
constexpr JAX_SAMPLE_ANYWHERE int64_t tiles_in_row(int64_t vocab) {
  return (vocab + 7 + kTileTokens - 1) / kTileTokens;
}

constexpr int64_t tile_workspace_size(int64_t rows, int64_t vocab) {
  return rows * tiles_in_row(vocab) * kBytesPerTile;
}

}  // namespace jax_sample
