// The fused kernel: one cluster a row. docs/fused-kernel.md is the guide to it.
//
// Compiled once for each JAX_SAMPLE_LOGIT, so that the types build in parallel.
#include "core/rule.h"
#include "cuda/fused/kernel.h"
#include "cuda/fused/passes.cuh"

namespace jax_sample::cuda {

union Words {
  __device__ Words() {}
  Settings settings;
  uint32_t words[SettingsSources::kWords];
};

// Only starts the copies. They land while the row's first pass runs.
JAX_SAMPLE_INLINE void fetch_settings(const SettingsSources& sources, const Batch& batch,
                                      uint32_t* words) {
  if (warp_lane() != 0) return;
#pragma unroll 1
  for (uint32_t at = threadIdx.x / kWarp; at < sources.kWords; at += blockDim.x / kWarp) {
    const SettingsSources::Source& source = sources.words[at];
    if (source.data) {
      const uint64_t place = batch.place(Cluster::number(), source.axes) * source.stride;
      __pipeline_memcpy_async(words + at, source.data + place, sizeof(uint32_t));
    } else {
      words[at] = source.absent;
    }
  }
  __pipeline_commit();
}

template <class Logit, Task kTask>
__global__ void __launch_bounds__(kMaxBlockThreads)
    fused(const __grid_constant__ SettingsSources sources,
          const __grid_constant__ Problem problem) {
  __shared__ StaticShared shared;
  __shared__ Words settings;
  fetch_settings(sources, problem.batch, settings.words);
  Block block(shared.warps);
  Passes<Logit> passes(problem.logits_of<Logit>(Cluster::number()), shared, block);
  StreamedRow row(passes);
  Rule<kTask, decltype(row)>::apply(problem, Cluster::number(), row, settings.settings);
}

template <class Logit>
FusedKernel fused_kernel(Task task) {
  return with_task<Logit>(task, [](auto task) {
    return FusedKernel{reinterpret_cast<const void*>(fused<Logit, decltype(task)::value>),
                       SharedLayout<RankOf<ValueOf<Logit>>>::kBytesPerThread};
  });
}

template FusedKernel fused_kernel<JAX_SAMPLE_LOGIT>(Task);

}  // namespace jax_sample::cuda
