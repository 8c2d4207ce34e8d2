// The fused kernel: one cluster a row. docs/fused-kernel.md is the guide to it.
//
// Compiled once for each JAX_SAMPLE_LOGIT, so that the types build in parallel.
#include <cuda_pipeline_primitives.h>

#include "core/rule.h"
#include "cuda/cluster/kernel.h"
#include "cuda/cluster/passes.cuh"

namespace jax_sample::cuda {

union Words {
  __device__ Words() {}
  Settings settings;
  uint32_t words[SettingsSources::kWords];
};

// Only starts the copies. They land while the row's start is on its way.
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

// Keeps the memory busy while this block selects and draws.
template <class Logit>
JAX_SAMPLE_INLINE void read_ahead(const Problem& problem, ReadAhead ahead) {
#if __CUDA_ARCH__ >= 900
  const uint32_t row = Cluster::number() + ahead.rows;
  if (!ahead.bytes || row >= problem.batch.rows || threadIdx.x != blockDim.x - 1) return;
  const Logit* logits =
      static_cast<const Logit*>(problem.logits.data) + uint64_t(row) * problem.vocab;
  const uintptr_t aligned = (reinterpret_cast<uintptr_t>(logits) + 15) / 16 * 16;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(aligned), "r"(ahead.bytes));
#endif
}

JAX_SAMPLE_INLINE bool can_draw_in_one_pass(const Problem& problem, const Settings& s) {
  return problem.key.data && !problem.high_noise && keeps_all(problem, s) &&
         is_moderate(s.temperature);
}

template <class Logit, Task kTask>
__global__ void __launch_bounds__(kMaxBlockThreads)
    fused(const __grid_constant__ SettingsSources sources, const __grid_constant__ Problem problem,
          const ReadAhead ahead) {
  __shared__ StaticShared shared;
  __shared__ Words words;
  const Settings& settings = words.settings;
  const uint32_t number = Cluster::number();
  fetch_settings(sources, problem.batch, words.words);
  Block block(shared.warps);
  Passes<Logit> passes(problem.logits_of<Logit>(number), shared, block);
  passes.prefetch();
  __pipeline_wait_prior(0);
  __syncthreads();

  FirstPass<ValueOf<Logit>> first;
  if (kTask == Task::kRandomSample || !can_draw_in_one_pass(problem, settings)) {
    first = passes.scan();
    read_ahead<Logit>(problem, ahead);
  } else if constexpr (kTask != Task::kRandomSample) {
    first = passes.draw_in_one_pass(problem.noise_of(number, settings), settings.temperature);
    if constexpr (kTask == Task::kSample) {
      if (first.winner >= 0 && is_valid(settings, first.maximum)) {
        if (passes.lane() == 0) problem.token[number] = first.winner;
        return;
      }
      first.winner = -1;  // a constant, which takes no register
    }
  }
  StreamedRow row(passes, first);
  Rule<kTask, decltype(row)>::apply(problem, number, row, settings);
}

template <class Logit>
FusedKernel fused_kernel(Task task) {
  return with_task<Logit>(task, [](auto task) {
    return FusedKernel{reinterpret_cast<const void*>(fused<Logit, decltype(task)::value>),
                       SharedLayout<SortKeyOf<ValueOf<Logit>>>::kBytesPerThread};
  });
}

template FusedKernel fused_kernel<JAX_SAMPLE_LOGIT>(Task);

}  // namespace jax_sample::cuda
