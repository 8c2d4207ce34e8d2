// How many threads a row gets. Results never depend on this, only the time does.
#pragma once

#include <algorithm>

#include "core/problem.h"

namespace jax_sample::cuda {

// Both are powers of two.
struct LaunchShape {
  int32_t block_threads, cluster_blocks;
};

struct DeviceLimits {
  int32_t multiprocessors;
  int32_t block_threads;   // as many as the card's shared memory allows
  int32_t cluster_blocks;  // 1 on a card without clusters
};

// Whether rows will probably keep few tokens, and so be read once and cost about the same. Top-k
// and min-p that both vary by row suggest a server's mixed batch, in which some rows have neither.
inline bool looks_sparse(const Problem& p) {
  const bool mixed = p.top_k.axes && p.min_p.axes;
  return p.all_greedy || (!mixed && (p.top_k.data || (p.min_p.data && !p.top_p.data)));
}

// The figures come from a sweep of all shapes on an H100, over the benchmark's grid.
inline LaunchShape choose_launch_shape(const Problem& p, int64_t row_bytes,
                                       const DeviceLimits& device) {
  const int64_t rows = p.batch.rows, processors = device.multiprocessors;
  const bool sparse = looks_sparse(p);
  // The short list holds one token a thread, and ties can treble what top-k has to list.
  const bool lists = p.top_k.data || p.task != Task::kSample;
  LaunchShape shape = {lists ? 512 : 256, 1};

  // Sparse rows are split only to occupy idle processors. The others differ in cost and are read
  // again, so they are split further: to even out the load, and to stay in L2 between passes.
  const int64_t thread_goal = processors * (sparse ? 512 : 1024);
  const int64_t least_bytes = (sparse ? 32 : 16) * shape.block_threads;
  const int64_t most_bytes = sparse ? INT64_MAX : lists ? 256 << 10 : 64 << 10;
  const auto can_double = [&] {
    const int64_t blocks = 2 * shape.cluster_blocks;
    return rows * blocks * shape.block_threads <= thread_goal && row_bytes / blocks >= least_bytes;
  };
  const int32_t most_blocks = std::min(device.cluster_blocks, sparse && lists ? 8 : 16);
  while (shape.cluster_blocks < most_blocks &&
         (can_double() || row_bytes / shape.cluster_blocks > most_bytes)) {
    shape.cluster_blocks *= 2;
  }

  if (device.cluster_blocks == 1 && row_bytes > 32 << 10) {
    // Without clusters, only a larger block can do either.
    if (!sparse) shape.block_threads = 512;
    if (rows <= processors) shape.block_threads = 1024;
  }
  // Many small blocks hide each other's serial steps best.
  if (sparse && !lists && rows > 4 * processors) shape.block_threads = 128;
  shape.block_threads = std::min(shape.block_threads, device.block_threads);
  return shape;
}

}  // namespace jax_sample::cuda
