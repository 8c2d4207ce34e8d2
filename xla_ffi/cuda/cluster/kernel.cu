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

// Returns the row's token.
template <class Source, Task kTask>
JAX_SAMPLE_INLINE int32_t sample_row(const SettingsSources& sources, ClusterLaunch launch,
                                     const Problem& problem, uint32_t number, StaticShared& shared,
                                     Block& block) {
  __shared__ SharedSettings fetched;
  const Settings& settings = fetched.settings;
  sources.fetch(problem.batch, number, fetched.words);
  Passes<Source> passes(problem.logits_of<Source>(number), shared, block);
  passes.prefetch();
  __pipeline_wait_prior(0);
  __syncthreads();

  FirstPass<typename Source::Value> first;
  constexpr bool kGumbel = kTask == Task::kSample || kTask == Task::kLogprobs;
  if (!kGumbel || !can_draw_in_one_pass(problem, settings)) {
    first = passes.scan();
    read_ahead<Source>(problem, launch.read_ahead);
  } else if constexpr (kGumbel) {
    const Noise noise = problem.noise_of(number, settings);
    first = passes.draw_in_one_pass(noise, settings.temperature);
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
  if constexpr (kTask == Task::kSample || kTask == Task::kRandomSample) {
    Block block(shared.warps);
    sample_row<Source, kTask>(sources, launch, problem, Cluster::number(), shared, block);
  } else {
    if (launch.precedes_ours) let_next_kernel_start();
    // Each row of a walk starts afresh. Whatever else lived from row to row would be spilled, and
    // would slow the calls that have no tree.
    uint32_t row = Cluster::number() * tree_nodes(problem);
    for (uint32_t depth = 0;; ++depth) {
      Block block(shared.warps);
      const int32_t token = sample_row<Source, kTask>(sources, launch, problem, row, shared, block);
      if (!problem.parents) return;
      // The shuffle tells the compiler that all lanes agree.
      row = __shfl_sync(kAllLanes, follow(problem, row, depth, token, block), 0);
      if (row == kEndOfWalk) return;
      Cluster::stop(shared.blocks);
    }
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
