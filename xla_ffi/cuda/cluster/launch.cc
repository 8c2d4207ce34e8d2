#include "cuda/cluster/launch.h"

#include "cuda/cluster/kernel.h"
#include "cuda/cluster/launch_shape.h"
#include "cuda/common/either_half.h"
#include "cuda/device.h"

namespace jax_sample::cuda {
namespace {

constexpr int32_t kMostClusterBlocks = 16;

// Lifts the kernel's own limits to the device's, and returns those. They are always set to the same
// values, so concurrent calls cannot disturb each other.
Status lift_limits(const ClusterKernel& kernel, const Device& device, DeviceLimits& limits) {
  limits = {device.sms, device.kernel.maxThreadsPerBlock,
            device.has_hopper_code ? kMostClusterBlocks : 1};
  const int dynamic_bytes = device.shared_bytes - int(device.kernel.sharedSizeBytes);
  while (int(limits.block_threads * kernel.shared_bytes_per_thread) > dynamic_bytes) {
    limits.block_threads /= 2;
  }
  const auto allow = [&](cudaFuncAttribute attribute, int value) {
    return check(cudaFuncSetAttribute(kernel.function, attribute, value), "configuring the kernel");
  };
  JAX_SAMPLE_TRY(allow(cudaFuncAttributeMaxDynamicSharedMemorySize,
                       limits.block_threads * kernel.shared_bytes_per_thread));
  if (!device.has_hopper_code) return {};
  return allow(cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

// Halves the cluster until the device can hold it. That depends on the card, on the block's size,
// and on whether the card is split by MIG, whose slices allow fewer than the usual 8 blocks.
Status fit_cluster(const void* kernel, Launch& launch) {
  if (launch.blocks_y == 1) return {};
  cudaLaunchAttribute unused;
  const cudaLaunchConfig_t config = launch.config(nullptr, unused);
  int most;
  JAX_SAMPLE_TRY(check(cudaOccupancyMaxPotentialClusterSize(&most, kernel, &config),
                       "asking for the largest cluster"));
  while (int(launch.blocks_y) > std::max(most, 1)) launch.blocks_y /= 2;
  return {};
}

ClusterKernel choose_kernel(const Problem& problem) {
  const Task task = problem.parents ? Task::kAny : problem.task;
  // A Gumbel token of float16 logits comes from bfloat16's kernel, to spare the build. The other
  // tasks may weigh the whole row, which would take up to half as long again there.
  if (problem.type == LogitType::kFloat16 && task != Task::kSample) {
    return cluster_kernel<EditedSource<Float16>>(task);
  }
  return with_source<GeneralSource>(problem, has_edits(problem), [&](auto source) {
    return cluster_kernel<decltype(source)>(task);
  });
}

}  // namespace

Status launch_clusters(const Problem& problem, LaunchOverrides overrides,
                       const Launcher& launcher) {
  const ClusterKernel kernel = choose_kernel(problem);
  const int64_t row_bytes = with_logit_type(
      problem.type, [&](auto logit) { return int64_t(problem.vocab.size * sizeof(logit)); });
  Device device;
  JAX_SAMPLE_TRY(query_device(kernel.function, device));
  if (launcher.only_load) return {};  // The query has loaded it.
  DeviceLimits limits;
  JAX_SAMPLE_TRY(lift_limits(kernel, device, limits));
  if (overrides.before_hopper()) limits.cluster_blocks = 1;

  LaunchShape shape = choose_launch_shape(problem, row_bytes, limits);
  if (overrides.block_threads) {
    shape.block_threads = std::min<int32_t>(overrides.block_threads, limits.block_threads);
  }
  Launch launch = {problem.batch.rows / tree_nodes(problem), uint32_t(shape.cluster_blocks),
                   uint32_t(shape.block_threads),
                   shape.block_threads * kernel.shared_bytes_per_thread};
  JAX_SAMPLE_TRY(fit_cluster(kernel.function, launch));
  if (overrides.cluster_blocks && device.has_hopper_code)
    launch.blocks_y = overrides.cluster_blocks;
  shape.cluster_blocks = launch.blocks_y;
  launch.clustered = launch.blocks_y > 1;
  return launcher.launch(
      "launching the fused kernel", kernel.function, launch, SettingsSources::of(problem),
      ClusterLaunch{choose_read_ahead(problem, row_bytes, shape, limits), launcher.precedes_ours},
      problem);
}

}  // namespace jax_sample::cuda
