// The cluster kernel: one cluster a row. docs/fused-kernel.md is the guide to it.
//
// Compiled once for each JAX_SAMPLE_LOGIT and JAX_SAMPLE_SOURCE, so that the types build in
// parallel.
#include "core/rule.h"
#include "core/tree.h"
#include "cuda/cluster/kernel.h"
#include "cuda/cluster/passes.cuh"
#include "cuda/common/early_launch.cuh"

namespace jax_sample::cuda {

// Shared memory cannot have Settings' initial values, and the union leaves them out.
union SharedSettings {
  __device__ SharedSettings() {}
  Settings settings;
  uint32_t words[SettingsSources::kWords];
};

// Keeps the memory busy while this block selects and draws.
template <class Source>
JAX_SAMPLE_INLINE void read_ahead(const Problem& problem, ReadAhead ahead) {
#if __CUDA_ARCH__ >= 900
  const uint32_t row = Cluster::number() + ahead.rows;
  if (!ahead.bytes || row >= problem.batch.rows || threadIdx.x != blockDim.x - 1) return;
  const auto* logits = problem.logits_of<LogitSource<typename Source::Stored>, true>(row).data;
  const uintptr_t aligned = (reinterpret_cast<uintptr_t>(logits) + 15) / 16 * 16;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(aligned), "r"(ahead.bytes));
#endif
}

JAX_SAMPLE_INLINE bool can_draw_in_one_pass(const Problem& problem, const Settings& s) {
  return problem.noise.mode == NoiseMode::kLow && keeps_all(problem, s) &&
         is_moderate(s.temperature);
}

// Returns the row's token. With `is_first`, this is the first row of the kernel.
template <class Source, Task kTask>
JAX_SAMPLE_INLINE int32_t sample_row(const SettingsSources& sources, ClusterLaunch launch,
                                     const Problem& problem, uint32_t number, StaticShared& shared, Block& block,
                                     bool is_first) {
  __shared__ SharedSettings fetched;
  const Settings& settings = fetched.settings;
  sources.fetch(problem.batch, number, fetched.words);
  Passes<Source> passes(problem.logits_of<Source>(number), shared, block);
  if (is_first) Cluster::announce(shared.blocks);
  passes.prefetch();
  __pipeline_wait_prior(0);
  __syncthreads();

  FirstPass<typename Source::Value> first;
  constexpr bool kGumbel = kTask == Task::kSample || kTask == Task::kLogprobs;
  if (!kGumbel || !can_draw_in_one_pass(problem, settings)) {
    first = passes.scan(is_first);
    read_ahead<Source>(problem, launch.read_ahead);
  } else if constexpr (kGumbel) {
    const Noise noise = problem.noise_of(number, settings);
    first = passes.draw_in_one_pass(noise, settings.temperature, is_first);
    if constexpr (kTask == Task::kSample) {
      if (first.winner >= 0 && is_valid(settings, first.maximum)) {
        if (passes.lane() == 0) problem.token.set(number, first.winner);
        return first.winner;
      }
      first.winner = -1;  // Now it is a constant, which takes no register.
    }
  }
  StreamedRow row(passes, first);
  return Rule<kTask, decltype(row)>::apply(problem, number, row, settings);
}

template <class Source, Task kTask>
__global__ void __launch_bounds__(kMaxBlockThreads)
    sample_rows(const __grid_constant__ SettingsSources sources, const ClusterLaunch launch,
                const __grid_constant__ Problem problem) {
  __shared__ StaticShared shared;
  Block block(shared.warps);
  if constexpr (kTask == Task::kSample || kTask == Task::kRandomSample) {
    sample_row<Source, kTask>(sources, launch, problem, Cluster::number(), shared, block, true);
  } else {
    if (launch.precedes_ours) let_next_kernel_start();
    Walk walk(problem, Cluster::number());
    int32_t token;
    do {
      token =
          sample_row<Source, kTask>(sources, launch, problem, walk.row(), shared, block, walk.is_at_root());
    } while (problem.parents && walk.follow(token, block));
  }
}

template <class Source>
ClusterKernel cluster_kernel(Task task) {
  return with_task<Source>(task, [](auto task) {
    return ClusterKernel{reinterpret_cast<const void*>(sample_rows<Source, decltype(task)::value>),
                         SharedLayout<SortKeyOf<typename Source::Value>>::kBytesPerThread};
  });
}

template ClusterKernel cluster_kernel<JAX_SAMPLE_SOURCE<JAX_SAMPLE_LOGIT>>(Task);

}  // namespace jax_sample::cuda
