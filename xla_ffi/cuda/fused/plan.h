#pragma once

#include "cuda/errors.h"

namespace jax_sample::cuda {

// For tests and tuning; 0 leaves the choice to the plan. One block a cluster is the path that cards
// without clusters take.
struct LaunchOverrides {
  int64_t block_threads = 0, cluster_blocks = 0;
};

// The sort-free sampler: one launch, and no workspace.
class FusedPlan {
 public:
  FusedPlan(int64_t rows, int64_t vocab, LogitType type, LaunchOverrides overrides = {})
      : shape_{rows, vocab, type}, overrides_(overrides) {}

  size_t workspace_size() const { return 0; }

  // Enqueues the work on `stream`, on the current device, and returns.
  Status run(const Problem& problem, void* workspace, size_t workspace_bytes,
             cudaStream_t stream) const;

 private:
  PlanShape shape_;
  LaunchOverrides overrides_;
};

}  // namespace jax_sample::cuda
