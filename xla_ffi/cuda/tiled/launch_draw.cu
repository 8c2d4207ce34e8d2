#include "cuda/tiled/block_partials.cuh"
#include "cuda/tiled/gumbel_row.cuh"
#include "cuda/tiled/launch.cuh"
#include "cuda/tiled/warp_partials.cuh"

namespace jax_sample::cuda {
namespace {

uint32_t choose_block_tiles(const Problem& p, int64_t sms) {
  using namespace tuning;
  const int64_t tiles = p.batch.rows * tiles_in_row(p.vocab.size);
  const bool min_p = p.min_p.width != kAbsent;
  if (tiles <= sms * (min_p ? kMostUnprunedTilesWithMinP : kMostUnprunedTiles)) return 1;
  const bool longest =
      tiles >= sms * kTilesForFourAWarp && p.type != LogitType::kFloat32 && !min_p && !p.all_greedy;
  return kWarpsPerBlock * (longest ? 4 : tiles >= sms * kTilesForTwoAWarp ? 2 : 1);
}

template <class Source, Task kTask>
Status launch_draw(const Problem& problem, const Workspaces& workspaces, LaunchOverrides overrides,
                   const Launcher& launcher) {
  const void* const reduction = address_of(reduce_draws<Source, kTask>);
  Device device;
  JAX_SAMPLE_TRY(query_device(reduction, device));
  TileGrid grid = tile_grid(problem, workspaces);
  grid.block_tiles =
      overrides.block_tiles ? overrides.block_tiles : choose_block_tiles(problem, device.sms);
  const void* const partials = address_of(grid.block_tiles == 1 ? block_partials<Source, kTask>
                                                                : warp_partials<Source, kTask>);
  // A row's blocks start together, which suits the memory better than a block of each row.
  const Launch by_tile = {(grid.tiles - 1) / grid.block_tiles + 1, grid.rows, kPartialThreads};
  JAX_SAMPLE_TRY(launcher.launch("launching the partials", partials, by_tile, grid, problem));
  Launch by_row = {problem.batch.rows, 1, kReductionThreads};
  by_row.early = device.can_start_early(overrides);
  return launcher.launch("launching the reduction", reduction, by_row, grid, problem);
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
