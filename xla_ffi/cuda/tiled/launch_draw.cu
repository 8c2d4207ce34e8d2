#include "cuda/tiled/block_partials.cuh"
#include "cuda/tiled/gumbel_row.cuh"
#include "cuda/tiled/launch.cuh"
#include "cuda/tiled/warp_partials.cuh"

namespace jax_sample::cuda {
namespace {

// Results never depend on this. The figures come from a sweep on an H100.
uint32_t choose_block_tiles(const Problem& p, int64_t sms) {
  const int64_t tiles = p.batch.rows * tiles_in_row(p.vocab.size);
  const bool min_p = p.min_p.width != kAbsent;
  // Min-p leaves so few tokens that pruning pays sooner.
  if (tiles <= sms * (min_p ? 2 : kMostTilesPerSm)) return 1;
  // A block with more tiles spreads the cost of its start and prunes better, but the last such
  // blocks leave the chip idle for longer.
  const bool longest =
      tiles >= sms * 1440 && p.type != LogitType::kFloat32 && !min_p && !p.all_greedy;
  return kWarpsPerBlock * (longest ? 4 : tiles >= sms * 360 ? 2 : 1);
}

template <class Source, Task kTask>
Status launch_draw(const Problem& problem, const Workspaces& workspaces, LaunchOverrides overrides,
                   const Launcher& launcher) {
  TiledLaunch launch(problem, workspaces, address_of(reduce_draws<Source, kTask>),
                     kReductionThreads);
  JAX_SAMPLE_TRY(query_device(launch.reduction, launch.device));
  TileGrid& grid = launch.grid;
  grid.block_tiles = overrides.block_tiles ? overrides.block_tiles
                                           : choose_block_tiles(problem, launch.device.sms);
  const bool by_blocks = grid.block_tiles == 1;
  // A row's blocks start together, which suits the memory better than a block of each row.
  const Launch shape = {(grid.tiles - 1) / grid.block_tiles + 1, grid.rows, kPartialThreads};
  return launch.run(
      address_of(by_blocks ? block_partials<Source, kTask> : warp_partials<Source, kTask>), shape,
      overrides, launcher);
}

}  // namespace

Status launch_tiled_draw(const Problem& problem, const Workspaces& workspaces,
                         LaunchOverrides overrides, const Launcher& launcher) {
  return with_tiled_source(problem, [&](auto source) {
    using Source = decltype(source);
    const auto launch = problem.task == Task::kSample ? launch_draw<Source, Task::kSample>
                                                      : launch_draw<Source, Task::kLogprobs>;
    return launch(problem, workspaces, overrides, launcher);
  });
}

}  // namespace jax_sample::cuda
