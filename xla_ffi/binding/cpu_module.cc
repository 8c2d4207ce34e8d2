// jax_sample._cpu: the CPU handler, and what Python needs to know without a GPU.
#include <nanobind/nanobind.h>

#include "binding/decode.h"
#include "binding/describe.h"
#include "cpu/instruction_sets.h"
#include "cpu/verify.h"

namespace jax_sample {
namespace {

Status run(Call& call, const cpu::Loops& loops, const cpu::ThreadPool& pool) {
  if (call.verification) {
    JAX_SAMPLE_TRY(attach_workspaces(*call.verification, call.verification_workspaces));
    cpu::verify(*call.verification, loops, pool);
  } else {
    JAX_SAMPLE_TRY(attach_edit_workspace(call.problem, call.workspaces.edits));
    cpu::solve(call.problem, loops, pool);
  }
  return {};
}

Status run_fused(ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes, ffi::ThreadPool pool) {
  Call call;
  JAX_SAMPLE_TRY(decode(operands, results, attributes, call));
  std::string_view name = call.attributes.instruction_set;
  if (name.empty()) name = cpu::instruction_sets().back().name;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (set.name != name) continue;
    const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
    return run(call, *set.loops, {pool.num_threads(), schedule});
  }
  return invalid_argument("this CPU lacks the instruction set ", name);
}

XLA_FFI_DEFINE_HANDLER(
    kFused, [](auto... call) { return to_ffi(run_fused(call...)); },
    bind_call().Ctx<ffi::ThreadPool>());

}  // namespace
}  // namespace jax_sample

NB_MODULE(_cpu, module) {
  using namespace jax_sample;
  module.attr("fused") = nanobind::capsule(reinterpret_cast<void*>(kFused));
  module.def("instruction_sets", [] {
    nanobind::list names;
    for (const auto& set : cpu::instruction_sets())
      names.append(nanobind::str(set.name.data(), set.name.size()));
    return names;
  });
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("source_digest") = JAX_SAMPLE_SOURCE_DIGEST;
  define_descriptions(module);
}
