#pragma once

#include "core/tile_workspace.h"
#include "cuda/errors.h"

namespace jax_sample::cuda {

// For tests and tuning; 0 leaves the choice to the plan. One block a cluster, alone, gives the path
// of cards before Hopper. Any other shape also keeps a call from the tiled kernels.
struct LaunchOverrides {
  int64_t block_threads = 0, cluster_blocks = 0, block_tiles = 0;
};

// The sort-free sampler. Any call can run as one launch with no workspace. Given one, a call that
// has no cut to select takes the tiled kernels, which are faster.
class FusedPlan {
 public:
  FusedPlan(int64_t rows, int64_t vocab, LogitType type, LaunchOverrides overrides = {})
      : shape_{rows, vocab, type}, overrides_(overrides) {}

  size_t workspace_size() const { return tile_workspace_size(shape_.rows, shape_.vocab); }

  // Enqueues the work on `stream`, on the current device, and returns.
  Status run(const Problem& problem, void* workspace, size_t workspace_bytes,
             cudaStream_t stream) const;

 private:
  PlanShape shape_;
  LaunchOverrides overrides_;
};

}  // namespace jax_sample::cuda
