// The fused kernel: one cluster a row. docs/fused-kernel.md is the guide to it.
//
// Compiled once for each JAX_SAMPLE_LOGIT, so that the types build in parallel.
#include "core/rule.h"
#include "cuda/fused/kernel.h"
#include "cuda/fused/passes.cuh"

namespace jax_sample::cuda {

template <class Logit, Task kTask>
__global__ void __launch_bounds__(kMaxBlockThreads) fused(const __grid_constant__ Problem problem) {
  __shared__ StaticShared shared;
  Block block(shared.warps);
  Passes<Logit> passes(problem.logits_of<Logit>(Cluster::number()), shared, block);
  StreamedRow row(passes);
  Rule<kTask, decltype(row)>::apply(problem, Cluster::number(), row);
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
