// Scratch memory, which a call takes from XLA as extra results.
#pragma once

#include <cstddef>

namespace jax_sample {

struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

struct Workspaces {
  Workspace main;  // the sort's buffers, or the tiled route's partial draws
};

// Calls visit(name of the result, workspace) for each.
template <class Visit>
void for_each_workspace(Workspaces& workspaces, Visit visit) {
  visit("workspace", workspaces.main);
}

}  // namespace jax_sample
