// jax_sample._cuda: the two CUDA handlers. Importing it needs no driver.
#include <nanobind/nanobind.h>

#include "binding/decode.h"
#include "cuda/cluster/plan.h"
#include "cuda/sort/plan.h"

namespace jax_sample {
namespace {

Status run_fused(ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes, cudaStream_t stream) {
  Call call;
  JAX_SAMPLE_TRY(decode(operands, results, attributes, call));
  cuda::LaunchOverrides overrides;
  JAX_SAMPLE_TRY(read_attribute(attributes, "block_threads", overrides.block_threads));
  JAX_SAMPLE_TRY(read_attribute(attributes, "cluster_blocks", overrides.cluster_blocks));
  JAX_SAMPLE_TRY(read_attribute(attributes, "block_tiles", overrides.block_tiles));
  const Problem& problem = call.problem;
  return cuda::FusedPlan(problem.batch.rows, problem.vocab, problem.type, overrides)
      .run(problem, call.workspace, call.workspace_bytes, stream);
}

Status run_cub(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
               cudaStream_t stream) {
  Call call;
  JAX_SAMPLE_TRY(decode(operands, results, attributes, call));
  const Problem& problem = call.problem;
  return cuda::SortPlan(problem.batch.rows, problem.vocab, problem.type)
      .run(problem, call.workspace, call.workspace_bytes, stream);
}

XLA_FFI_DEFINE_HANDLER(kFused, [](auto... call) { return to_ffi(run_fused(call...)); },
                       bind_call().Ctx<ffi::PlatformStream<cudaStream_t>>(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kCub, [](auto... call) { return to_ffi(run_cub(call...)); },
                       bind_call().Ctx<ffi::PlatformStream<cudaStream_t>>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_sample

NB_MODULE(_cuda, module) {
  module.attr("fused") = nanobind::capsule(reinterpret_cast<void*>(jax_sample::kFused));
  module.attr("cub") = nanobind::capsule(reinterpret_cast<void*>(jax_sample::kCub));
}
