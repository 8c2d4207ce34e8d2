// How many threads a row gets. Results never depend on this, only the time does.
#pragma once

#include <algorithm>
#include <cstdint>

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

inline LaunchShape choose_launch_shape(int64_t rows, int64_t row_bytes,
                                       const DeviceLimits& device) {
  LaunchShape shape = {std::min(512, device.block_threads), 1};
  while (shape.cluster_blocks < device.cluster_blocks && row_bytes / shape.cluster_blocks > 16384 &&
         (rows * shape.cluster_blocks < device.multiprocessors ||
          row_bytes / shape.cluster_blocks > 131072)) {
    shape.cluster_blocks *= 2;
  }
  return shape;
}

}  // namespace jax_sample::cuda
