#pragma once

#include "core/sort_workspace.h"
#include "cuda/errors.h"

namespace jax_sample::cuda {

// InfiniCore's pipeline: fill, sort, weigh, scan, pick. A whole chunk of rows takes each step at
// once.
class SortPlan {
 public:
  SortPlan(int64_t rows, int64_t vocab, LogitType type)
      : shape_{rows, vocab, type}, layout_(rows, vocab) {}

  size_t workspace_size() const { return layout_.bytes; }

  // Enqueues the work on `stream`, on the current device, and returns. The workspace may hold
  // anything and start at any address.
  Status run(const Problem& problem, void* workspace, size_t workspace_bytes,
             cudaStream_t stream) const;

 private:
  PlanShape shape_;
  SortWorkspace layout_;
};

}  // namespace jax_sample::cuda
