// Scratch memory, which a call takes from XLA as extra results.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/status.h"

namespace jax_sample {

struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

struct Workspaces {
  Workspace main;     // the sort's buffers, or a tiled route's partials for the draw
  Workspace softmax;  // a tiled route's partials for the other results
  Workspace edits;    // the records of core/edits.h
};

// Calls visit(name of the result, workspace) for each.
template <class Visit>
void for_each_workspace(Workspaces& workspaces, Visit visit) {
  visit("workspace", workspaces.main);
  visit("softmax_workspace", workspaces.softmax);
  visit("edit_workspace", workspaces.edits);
}

inline Status check_workspace(const Workspace& given, size_t needed, const char* user) {
  if (given.bytes >= needed && reinterpret_cast<uintptr_t>(given.data) % 16 == 0) return {};
  return invalid_argument("a workspace has ", given.bytes, " bytes, and ", user, " needs ", needed,
                          " on a 16-byte boundary");
}

}  // namespace jax_sample
