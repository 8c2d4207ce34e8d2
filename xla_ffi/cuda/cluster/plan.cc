#include "cuda/cluster/plan.h"

#include "cuda/cluster/kernel.h"
#include "cuda/cluster/launch_shape.h"
#include "cuda/tiled/launch.h"

namespace jax_sample::cuda {
namespace {

constexpr int32_t kLeastBlockThreads = 128, kPortableClusterBlocks = 8;

// Also lifts the kernel's own limits to the device's. They are always set to the same values, so
// concurrent calls cannot disturb each other.
Status prepare(const FusedKernel& kernel, DeviceLimits& limits) {
  int device, shared_bytes, major;
  cudaFuncAttributes compiled;
  JAX_SAMPLE_TRY(check(cudaGetDevice(&device), "finding the device"));
  JAX_SAMPLE_TRY(check(cudaFuncGetAttributes(&compiled, kernel.function), "loading the kernel"));
  const auto query = [&](cudaDeviceAttr attribute, int& value) {
    return check(cudaDeviceGetAttribute(&value, attribute, device), "querying the device");
  };
  JAX_SAMPLE_TRY(query(cudaDevAttrMultiProcessorCount, limits.sms));
  JAX_SAMPLE_TRY(query(cudaDevAttrMaxSharedMemoryPerBlockOptin, shared_bytes));
  JAX_SAMPLE_TRY(query(cudaDevAttrComputeCapabilityMajor, major));

  limits.block_threads = compiled.maxThreadsPerBlock;
  const auto dynamic_bytes = [&] {
    return int(limits.block_threads * kernel.shared_bytes_per_thread);
  };
  while (dynamic_bytes() + int(compiled.sharedSizeBytes) > shared_bytes) limits.block_threads /= 2;
  const auto allow = [&](cudaFuncAttribute attribute, int value) {
    return check(cudaFuncSetAttribute(kernel.function, attribute, value), "configuring the kernel");
  };
  JAX_SAMPLE_TRY(allow(cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes()));

  // Clusters of 16 are beyond what CUDA promises: only a whole Hopper card is known to take them.
  const bool whole_hopper = major == 9 && limits.sms >= 114;
  limits.cluster_blocks = compiled.ptxVersion < 90 ? 1 : whole_hopper ? 16 : kPortableClusterBlocks;
  if (limits.cluster_blocks <= kPortableClusterBlocks) return {};
  return allow(cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

SettingsSources sources_of(const Problem& p) {
  SettingsSources sources;
  const Settings absent;
  const auto describe = [&](const auto& field, auto operand, uint32_t words) {
    const uint32_t first =
        (reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&absent)) / 4;
    for (uint32_t at = 0; at < words; ++at) {
      const auto* data = reinterpret_cast<const uint32_t*>(operand.data);
      sources.words[first + at] = {data ? data + at : nullptr, operand.axes, words,
                                   bit_cast<uint32_t>(field)};
    }
  };
  describe(absent.temperature, p.temperature, 1);
  describe(absent.top_k, p.top_k, 1);
  describe(absent.top_p, p.top_p, 1);
  describe(absent.min_p, p.min_p, 1);
  describe(absent.random_val, p.random_val, 1);
  describe(absent.key[0], p.key, 2);
  describe(absent.noise_place[0], p.noise_place, 2);
  return sources;
}

Status check_override(const char* name, int64_t value, int64_t least) {
  if (value == 0 || (value >= least && value <= 1024 && (value & (value - 1)) == 0)) return {};
  return invalid_argument(std::string(name) + " is " + std::to_string(value) +
                          ", not a power of two from " + std::to_string(least) + " to 1024");
}

}  // namespace

Status FusedPlan::run(const Problem& problem, void* workspace, size_t workspace_bytes,
                      cudaStream_t stream) const {
  JAX_SAMPLE_TRY(shape_.check_fits(problem));
  JAX_SAMPLE_TRY(check_override("block_threads", overrides_.block_threads, kLeastBlockThreads));
  JAX_SAMPLE_TRY(check_override("cluster_blocks", overrides_.cluster_blocks, 1));
  JAX_SAMPLE_TRY(check_override("block_tiles", overrides_.block_tiles, 1));
  if (shape_.rows == 0) return {};

  const bool shape_forced = overrides_.block_threads || overrides_.cluster_blocks > 1;
  if (workspace && suits_tiles(problem) && !shape_forced) {
    return launch_tiled(problem, workspace, workspace_bytes,
                        {overrides_.block_tiles, overrides_.cluster_blocks == 1}, stream);
  }

  int64_t row_bytes;
  const FusedKernel kernel = with_logit_type(shape_.type, [&](auto logit) {
    row_bytes = shape_.vocab * sizeof(logit);
    return fused_kernel<decltype(logit)>(problem.task);
  });
  DeviceLimits limits;
  JAX_SAMPLE_TRY(prepare(kernel, limits));
  const bool clusters = limits.cluster_blocks > 1;
  if (overrides_.cluster_blocks == 1) limits.cluster_blocks = 1;
  LaunchShape shape = choose_launch_shape(problem, row_bytes, limits);
  if (overrides_.block_threads) shape.block_threads = overrides_.block_threads;
  if (overrides_.cluster_blocks && clusters) shape.cluster_blocks = overrides_.cluster_blocks;

  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {1, uint32_t(shape.cluster_blocks), 1};
  const cudaLaunchConfig_t launch = {dim3(shape_.rows, shape.cluster_blocks),
                                     dim3(shape.block_threads),
                                     shape.block_threads * kernel.shared_bytes_per_thread,
                                     stream,
                                     &cluster,
                                     shape.cluster_blocks > 1};
  SettingsSources sources = sources_of(problem);
  ReadAhead ahead = choose_read_ahead(problem, row_bytes, shape, limits);
  void* arguments[] = {&sources, const_cast<Problem*>(&problem), &ahead};
  return check(cudaLaunchKernelExC(&launch, kernel.function, arguments),
               "launching the fused kernel");
}

}  // namespace jax_sample::cuda
