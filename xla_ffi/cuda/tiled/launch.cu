#include "cuda/device.h"
#include "cuda/tiled/block_partials.cuh"
#include "cuda/tiled/launch.h"
#include "cuda/tiled/reduce.cuh"
#include "cuda/tiled/warp_partials.cuh"

namespace jax_sample::cuda {
namespace {

// Results never depend on this. The figures come from a sweep on an H100.
uint32_t choose_block_tiles(const Problem& p, int64_t sms) {
  const int64_t tiles = p.batch.rows * tiles_in_row(p.vocab.size);
  const bool min_p = p.min_p.width != kAbsent;
  // Min-p leaves so few tokens that pruning pays sooner.
  if (tiles <= sms * (min_p ? 2 : 7)) return 1;
  // A block with more tiles spreads the cost of its start and prunes better, but the last such
  // blocks leave the chip idle for longer.
  const bool longest =
      tiles >= sms * 1440 && p.type != LogitType::kFloat32 && !min_p && !p.all_greedy;
  return kWarpsPerBlock * (longest ? 4 : tiles >= sms * 360 ? 2 : 1);
}

template <class Source>
Status launch(const Problem& problem, const Workspaces& workspaces, LaunchOverrides overrides,
              const Launcher& launcher) {
  const void* reduction = address_of(reduce_partials<Source>);
  Device device;
  JAX_SAMPLE_TRY(query_device(reduction, device));
  const TileGrid grid = {static_cast<DrawPartial*>(workspaces.main.data),
                         uint32_t(tiles_in_row(problem.vocab.size)),
                         overrides.block_tiles ? uint32_t(overrides.block_tiles)
                                               : choose_block_tiles(problem, device.sms)};

  const uint32_t rows = problem.batch.rows;
  const bool by_blocks = grid.block_tiles == 1;
  // A row's blocks start together, which suits the memory better than a block of each row.
  const Launch partials = {(grid.tiles - 1) / grid.block_tiles + 1, rows,
                           by_blocks ? kTileThreads : kWarpsPerBlock * kWarp};
  JAX_SAMPLE_TRY(
      launcher.launch("launching the partial draws",
                      address_of(by_blocks ? block_partials<Source> : warp_partials<Source>),
                      partials, grid, problem));

  Launch reduce = {rows, 1, kTileThreads};
  reduce.early = device.has_hopper_code && !overrides.before_hopper();
  return launcher.launch("launching the reduction", reduction, reduce, grid, problem);
}

}  // namespace

Status launch_tiled_draw(const Problem& problem, const Workspaces& workspaces,
                         LaunchOverrides overrides, const Launcher& launcher) {
  const Workspace& workspace = workspaces.main;
  const size_t needed = tile_workspace_size(problem.batch.rows, problem.vocab.size);
  if (workspace.bytes < needed || reinterpret_cast<uintptr_t>(workspace.data) % kBytesPerTile) {
    return invalid_argument("the workspace has ", workspace.bytes,
                            " bytes, and the tiled draw needs ", needed, " on a 16-byte boundary");
  }
  return with_source(problem, [&](auto source) -> Status {
    if constexpr (std::is_same_v<typename decltype(source)::Value, double>) {
      return invalid_argument("float64 logits need random_val");
    } else {
      return launch<decltype(source)>(problem, workspaces, overrides, launcher);
    }
  });
}

}  // namespace jax_sample::cuda
