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
  return problem.key && problem.noise.mode == NoiseMode::kLow && keeps_all(problem, s) &&
         is_moderate(s.temperature);
}

// float16 has only the kernel for any task. See choose_kernel in launch.cc.
template <class Source>
constexpr bool kIsFloat16 = std::is_same_v<typename Source::Stored, Float16>;

// Returns the row's token.
template <class Source, Task kTask>
JAX_SAMPLE_INLINE int32_t sample_row(const SettingsSources& sources, ClusterLaunch launch,
                                     const Problem& problem, uint32_t number, Block& block) {
  __shared__ SharedSettings fetched;
  const Settings& settings = fetched.settings;
  sources.fetch(problem.batch, number, fetched.words);
  Cluster::start(static_shared().blocks);
  Source logits = problem.logits_of<Source>(number);
  if constexpr (kMayBeFloat16<Source>)
    logits.transform.is_float16 = problem.type == LogitType::kFloat16;
  constexpr bool kSharesColdPasses = Source::kEdited && kTask == Task::kAny && !kIsFloat16<Source>;
  Passes<Source, kSharesColdPasses> passes(logits, block);
  passes.prefetch();
  __pipeline_wait_prior(0);
  __syncthreads();

  FirstPass<typename Source::Value> first;
  constexpr bool kGumbel = kServes<kTask, Task::kSample>;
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
  StaticShared& shared = static_shared();
  if constexpr (kTask != Task::kAny) {
    Block block(shared.warps);
    sample_row<Source, kTask>(sources, launch, problem, Cluster::number(), block);
  } else {
    if (launch.precedes_ours) let_next_kernel_start();
    // Each row of a walk starts afresh. Whatever else lived from row to row would be spilled, and
    // would slow the calls that have no tree.
    uint32_t row = Cluster::number() * tree_nodes(problem);
    uint32_t depth = 0;
    int32_t token = -1;
    Block block(shared.warps);
    // No launch takes this jump. But nvcc hoists nothing out of a loop that has two entries, and
    // what it would hoist is spilled too, which costs a tenth of the time.
    if (problem.batch.rows == 0) goto drawn;
    for (;; ++depth) {
      block.turns() = 0;
      token = sample_row<Source, kTask>(sources, launch, problem, row, block);
    drawn:
      if (!problem.parents) return;
      row = follow(problem, Cluster::number(), row, depth, token, block);
      row = __shfl_sync(kAllLanes, row, 0);  // This tells the compiler that all lanes agree.
      if (row == kEndOfWalk) return;
      Cluster::stop(shared.blocks);
    }
  }
}

template <class Source>
ClusterKernel cluster_kernel(Task task) {
  using Value = typename Source::Value;
  // The tasks share most of their steps, so only the commonest call has a kernel to itself.
  constexpr Task kCommonest = Order<Value>::kWide ? Task::kRandomSample : Task::kSample;
  auto kernel = sample_rows<Source, kTaskForAll<Value>>;
  if constexpr (!kIsFloat16<Source>) {
    if (task == kCommonest) kernel = sample_rows<Source, kCommonest>;
  }
  return {reinterpret_cast<const void*>(kernel), SharedLayout<SortKeyOf<Value>>::kBytesPerThread};
}

template ClusterKernel cluster_kernel<JAX_SAMPLE_SOURCE<JAX_SAMPLE_LOGIT>>(Task);

}  // namespace jax_sample::cuda
