// The cluster kernel, as its launch sees it.
#pragma once

#include "cuda/cluster/settings_fetch.h"

namespace jax_sample::cuda {

// The start of a later row, which a block prefetches once its own first pass is over.
struct ReadAhead {
  uint32_t rows, bytes;
};

struct ClusterLaunch {
  ReadAhead read_ahead;
  bool precedes_ours;  // see Launcher
};

struct ClusterKernel {
  const void* function;  // takes SettingsSources, a ClusterLaunch and a Problem
  uint32_t shared_bytes_per_thread;
};

template <class Source>
ClusterKernel cluster_kernel(Task task);

}  // namespace jax_sample::cuda
