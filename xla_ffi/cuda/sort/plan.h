// The implementation "cub".
#pragma once

#include "core/problem.h"
#include "core/sort_workspace.h"
#include "core/workspace.h"
#include "cuda/launcher.h"

namespace jax_sample::cuda {

// InfiniCore's pipeline: fill, sort, weigh, scan, pick. A whole chunk of rows takes each step at
// once.
class SortPlan {
 public:
  SortPlan(int64_t rows, int64_t vocab, LogitType type)
      : rows_(rows), vocab_(vocab), type_(type), layout_(rows, vocab) {}

  size_t workspace_size() const { return layout_.bytes; }

  // Enqueues the work on the current device, and returns. The workspace may hold
  // anything and start at any address.
  Status run(const Problem& problem, Workspace workspace, const Launcher& launcher) const;

 private:
  int64_t rows_, vocab_;
  LogitType type_;
  SortWorkspace layout_;
};

}  // namespace jax_sample::cuda
