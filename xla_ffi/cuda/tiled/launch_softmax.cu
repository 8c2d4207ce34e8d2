#include "cuda/tiled/few_tiles.cuh"
#include "cuda/tiled/launch.cuh"
#include "cuda/tiled/softmax_partials.cuh"
#include "cuda/tiled/softmax_row.cuh"

namespace jax_sample::cuda {

Status launch_softmax_partials(const Problem& problem, const Workspaces& workspaces,
                               LaunchOverrides overrides, const Launcher& launcher) {
  return with_tiled_source(problem, [&](auto source) {
    const void* const kernel = address_of(softmax_partials<decltype(source)>);
    const TileGrid grid = tile_grid(problem, workspaces);
    Launch launch = {(grid.rows * grid.tiles - 1) / kSoftmaxWarps + 1, 1, kSoftmaxWarps * kWarp};
    if (launcher.is_independent) {
      Device device;
      JAX_SAMPLE_TRY(query_device(kernel, device));
      launch.early = device.can_start_early(overrides);
    }
    return launcher.launch("launching the partials", kernel, launch, grid, problem);
  });
}

Status launch_tiled_softmax(const Problem& problem, const Workspaces& workspaces,
                            LaunchOverrides overrides, const Launcher& launcher) {
  const Result<int32_t>& ranks = problem.scored_ranks;
  if (ranks.width > 0 && !launcher.only_load) {
    const size_t bytes = sizeof(int32_t) * problem.batch.rows * ranks.width;
    JAX_SAMPLE_TRY(
        check(cudaMemsetAsync(ranks.data, 0, bytes, launcher.stream), "clearing the ranks"));
  }
  JAX_SAMPLE_TRY(launch_softmax_partials(problem, workspaces, overrides, launcher));
  return with_tiled_source(problem, [&](auto source) {
    using Source = decltype(source);
    // A draw alone is over so soon that the questions about other results would count.
    const void* kernel =
        address_of(workspaces.softmax.bytes ? reduce_softmaxes<Source, false>
                                            : reduce_softmaxes<Source, Source::kPlain>);
    Launch launch = {problem.batch.rows, 1, kSoftmaxRowThreads};
    // One thread takes a row's scored tokens in turn, so there must be few of those too.
    if (is_plain_score(problem) && problem.vocab.size <= kMostFewTiles * kTileTokens &&
        problem.scored_tokens.width <= 4) {
      kernel = address_of(score_few_tiles);
      launch = {(problem.batch.rows - 1) / kFewTilesThreads + 1, 1, kFewTilesThreads};
    }
    Device device;
    JAX_SAMPLE_TRY(query_device(kernel, device));
    launch.early = device.can_start_early(overrides);
    return launcher.launch("launching the reduction", kernel, launch,
                           tile_grid(problem, workspaces), problem);
  });
}

}  // namespace jax_sample::cuda
