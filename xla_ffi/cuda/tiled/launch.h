// The tiled draw, for calls with no cut to select. docs/fused-kernel.md is the guide to it.
#pragma once

#include "cuda/errors.h"

namespace jax_sample::cuda {

// Whether only a token is wanted, with no filter but min-p or with every row greedy, and each
// operand is either shared by all rows or given for each.
bool suits_tiles(const Problem& problem);

struct TiledOverrides {
  int64_t block_tiles = 0;  // 1 gives each tile a block; 0 leaves the choice to the launch
  bool before_hopper = false;
};

// Enqueues the heats and the final. The problem must suit tiles, and have a row.
Status launch_tiled(const Problem& problem, void* workspace, size_t workspace_bytes,
                    TiledOverrides overrides, cudaStream_t stream);

}  // namespace jax_sample::cuda
