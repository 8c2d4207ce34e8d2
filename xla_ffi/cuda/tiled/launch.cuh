// What the launches of the two tiled routes have in common.
#pragma once

#include "cuda/common/tile.cuh"
#include "cuda/device.h"
#include "cuda/tiled/launch.h"
#include "cuda/tiled/partial.cuh"

namespace jax_sample::cuda {

inline TileGrid tile_grid(const Problem& problem, const Workspaces& workspaces) {
  TileGrid grid = {};
  grid.draws = static_cast<DrawPartial*>(workspaces.main.data);
  grid.softmaxes = static_cast<SoftmaxPartial*>(workspaces.softmax.data);
  grid.flat = is_flat(problem);
  grid.rows = problem.batch.rows_in(problem.logits.axes);
  grid.tiles = tiles_in_row(problem.vocab.size);
  return grid;
}

// with_source, for the sources that the tiled routes take.
template <class Function>
Status with_tiled_source(const Problem& problem, Function function) {
  return with_source<CappedSource>(problem, false, [&](auto source) -> Status {
    if constexpr (std::is_same_v<typename decltype(source)::Value, double>) {
      return invalid_argument("float64 logits need random_val");
    } else {
      return function(source);
    }
  });
}

}  // namespace jax_sample::cuda
