// Which route a "fused" call takes on a GPU. This needs no CUDA, so that Python can ask the same
// code, on any machine, what scratch to give a call.
#pragma once

#include "core/problem.h"
#include "core/workspace.h"
#include "cuda/tuning.h"

namespace jax_sample::cuda {

enum class Route {
  kCluster,       // a cluster of blocks a row; it takes every call, and needs no workspace
  kTiledDraw,     // a Gumbel draw with no cut to select, tile by tile over the whole chip
  kTiledSoftmax,  // a cdf draw or a score with no cut to select, likewise
  kShort,         // many short rows, with a warp or part of one for each; it needs no workspace
};

// For tests and tuning; 0 leaves the choice to the route. One block a cluster, alone, gives the
// launches of cards before Hopper. Any other shape of block or cluster forces Route::kCluster.
// `row_lanes` forces Route::kShort where that accepts the call, with at least so many lanes a row.
struct LaunchOverrides {
  int64_t block_threads = 0, cluster_blocks = 0, block_tiles = 0, row_lanes = 0;

  bool before_hopper() const { return cluster_blocks == 1; }
};

// Whether each operand is either shared by all rows or given for each; see Batch::place.
bool is_flat(const Problem& problem);

// Whether this is a flat call that only scores tokens, with no filter. The short route has a kernel
// for those alone.
bool is_plain_score(const Problem& problem);

// The workspaces, with sizes and no data, that a tiled route needs for this problem.
Workspaces tiled_workspaces(const Problem& problem);

// The same for the workspaces that let a call take its fastest route.
Workspaces wanted_workspaces(const Problem& problem);

// The fastest route that accepts the problem and has its workspaces. No result depends on this.
Route choose_route(const Problem& problem, const Workspaces& workspaces, LaunchOverrides overrides);

}  // namespace jax_sample::cuda
