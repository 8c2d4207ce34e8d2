// The CPU's Runner for step_cases.h.
#pragma once

#include <cstdlib>

#include "cpu/instruction_sets.h"
#include "cpu/verify.h"
#include "host_memory.h"

namespace jax_sample::test {

struct CpuRunner {
  using Memory = HostMemory;

  const cpu::Loops* loops = cpu::instruction_sets().back().loops;

  void solve(Problem problem) const {
    Memory memory;
    if (!attach_edit_workspace(problem, take(memory, edit_workspace_size(problem))).ok()) abort();
    cpu::solve(problem, *loops, {});
  }

  void verify(Verification v) const {
    Memory memory;
    VerificationWorkspaces workspaces;
    workspaces.own = take(memory, lay_out_workspace(v, nullptr));
    workspaces.target.edits = take(memory, edit_workspace_size(v.target));
    workspaces.draft.edits = take(memory, edit_workspace_size(v.draft));
    if (!attach_workspaces(v, workspaces).ok()) abort();
    cpu::verify(v, *loops, {});
  }

  // A workspace may hold anything.
  static Workspace take(Memory& memory, size_t bytes) {
    return {memset(memory.allocate(bytes), 0xa5, bytes), bytes};
  }
};

}  // namespace jax_sample::test
