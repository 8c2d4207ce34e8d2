// Scratch memory, which a call takes from XLA as extra results.
#pragma once

#include <cstddef>

namespace jax_sample {

struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

struct Workspaces {
  Workspace main;     // the sort's buffers, or a tiled route's partials for the draw
  Workspace softmax;  // a tiled route's partials for the other results
};

// Calls visit(name of the result, workspace) for each.
template <class Visit>
void for_each_workspace(Workspaces& workspaces, Visit visit) {
  visit("workspace", workspaces.main);
  visit("softmax_workspace", workspaces.softmax);
}

}  // namespace jax_sample
