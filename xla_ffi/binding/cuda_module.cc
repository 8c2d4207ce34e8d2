// jax_sample._cuda: the two CUDA handlers. Importing it needs no driver.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "binding/decode.h"
#include "binding/seen_calls.h"
#include "cuda/fused.h"
#include "cuda/sort/plan.h"
#include "cuda/support.h"
#include "cuda/verify/launch.h"

namespace jax_sample {
namespace {

Status fused(const Call& call, const cuda::Launcher& launcher) {
  const Attributes& a = call.attributes;
  const cuda::LaunchOverrides overrides = {a.block_threads, a.cluster_blocks, a.block_tiles};
  if (call.verification) {
    return cuda::run_verification(*call.verification, call.verification_workspaces, overrides,
                                  launcher);
  }
  return cuda::run_fused(call.problem, call.workspaces, overrides, launcher);
}

Status cub(const Call& call, const cuda::Launcher& launcher) {
  if (call.verification) return invalid_argument("the sort does not verify a draft");
  const Problem& problem = call.problem;
  return cuda::SortPlan(problem.batch.rows, problem.vocab.size, problem.type)
      .run(problem, call.workspaces.main, launcher);
}

template <auto kRun, ffi::ExecutionStage kStage>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  static const auto* const bound =
      bind_call<kStage>()
          .template Ctx<ffi::PlatformStream<cudaStream_t>>()
          .To(
              [](ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes, cudaStream_t stream) {
                Call call;
                const Status decoded = decode(operands, results, attributes, call);
                if (!decoded.ok()) return to_ffi(decoded);
                return to_ffi(kRun(call, {stream, kStage == ffi::ExecutionStage::kInitialize}));
              },
              {ffi::Traits::kCmdBufferCompatible})
          .release();
  return bound->Call(frame);
}

// CUDA loads a kernel when it is first used, and may then wait for the whole device. That could
// deadlock with another device's collective, so the initialize stage, which XLA runs on all devices
// before any executes, goes through the call and loads its kernels without launching them. XLA runs
// it before every run of a program, and it has nothing to do after the first.
template <auto kRun>
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  static SeenCalls loaded;
  const auto load = handler<kRun, ffi::ExecutionStage::kInitialize>;
  int device;
  // A frame with no context only asks for the handler's traits.
  if (!frame->ctx || cudaGetDevice(&device) != cudaSuccess) return load(frame);
  const uint64_t call = SeenCalls::signature(*frame, device);
  if (loaded.has(call)) return nullptr;
  XLA_FFI_Error* const error = load(frame);
  if (!error) loaded.add(call);
  return error;
}

template <auto kRun>
nanobind::dict stages() {
  nanobind::dict stages;
  stages["initialize"] = nanobind::capsule((void*)&initialize<kRun>);
  stages["execute"] = nanobind::capsule((void*)&handler<kRun, ffi::ExecutionStage::kExecute>);
  return stages;
}

}  // namespace
}  // namespace jax_sample

NB_MODULE(_cuda, module) {
  using namespace jax_sample;
  module.attr("fused") = stages<fused>();
  module.attr("cub") = stages<cub>();
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("source_digest") = JAX_SAMPLE_SOURCE_DIGEST;
  module.attr("runtime_version") = CUDART_VERSION;
  module.attr("least_compute_capability") = cuda::least_compute_capability();
  module.def("why_unusable", &cuda::why_unusable);
}
