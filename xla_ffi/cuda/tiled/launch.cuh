// What the launches of the two tiled routes have in common.
#pragma once

#include "cuda/common/tile.cuh"
#include "cuda/device.h"
#include "cuda/tiled/launch.h"
#include "cuda/tiled/partial.cuh"

namespace jax_sample::cuda {

// A kernel that makes the partials, and one that reduces them.
struct TiledLaunch {
  TiledLaunch(const Problem& problem, const Workspaces& workspaces, const void* reduction,
              uint32_t reduction_threads)
      : problem(problem), reduction(reduction), reduction_threads(reduction_threads) {
    grid.draws = static_cast<DrawPartial*>(workspaces.main.data);
    grid.softmaxes = static_cast<SoftmaxPartial*>(workspaces.softmax.data);
    grid.flat = is_flat(problem);
    grid.rows = problem.batch.rows_in(problem.logits.axes);
    grid.tiles = tiles_in_row(problem.vocab.size);
  }

  bool can_start_early(LaunchOverrides overrides) const {
    return device.has_hopper_code && !overrides.before_hopper();
  }

  Status run(const void* partials, const Launch& shape, LaunchOverrides overrides,
             const Launcher& launcher) const {
    JAX_SAMPLE_TRY(launcher.launch("launching the partials", partials, shape, grid, problem));
    Launch reduce = {(problem.batch.rows - 1) / reduction_rows + 1, 1, reduction_threads};
    reduce.early = can_start_early(overrides);
    return launcher.launch("launching the reduction", reduction, reduce, grid, problem);
  }

  const Problem& problem;
  const void* reduction;
  uint32_t reduction_threads, reduction_rows = 1;  // of one block
  TileGrid grid = {};
  Device device;
};

// with_source, for the sources that the tiled routes take.
template <class Function>
Status with_tiled_source(const Problem& problem, Function function) {
  return with_source(problem, [&](auto source) -> Status {
    if constexpr (std::is_same_v<typename decltype(source)::Value, double>) {
      return invalid_argument("float64 logits need random_val");
    } else {
      return function(source);
    }
  });
}

}  // namespace jax_sample::cuda
