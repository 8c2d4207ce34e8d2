#include "cuda/tiled/few_tiles.cuh"
#include "cuda/tiled/launch.cuh"
#include "cuda/tiled/softmax_partials.cuh"
#include "cuda/tiled/softmax_row.cuh"

namespace jax_sample::cuda {

Status launch_tiled_softmax(const Problem& problem, const Workspaces& workspaces,
                            LaunchOverrides overrides, const Launcher& launcher) {
  const Result<int32_t>& ranks = problem.scored_ranks;
  if (ranks.width > 0 && !launcher.only_load) {
    const size_t bytes = sizeof(int32_t) * problem.batch.rows * ranks.width;
    JAX_SAMPLE_TRY(
        check(cudaMemsetAsync(ranks.data, 0, bytes, launcher.stream), "clearing the ranks"));
  }
  return with_tiled_source(problem, [&](auto source) {
    using Source = decltype(source);
    const auto reduction =
        workspaces.softmax.bytes ? reduce_softmaxes<Source, false> : reduce_softmaxes<Source, true>;
    TiledLaunch launch(problem, workspaces, address_of(reduction), kSoftmaxRowThreads);
    // One thread takes a row's scored tokens in turn, so there must be few of those too.
    if (is_plain_score(problem) && problem.vocab.size <= kMostFewTiles * kTileTokens &&
        problem.scored_tokens.width <= 4) {
      launch.reduction = address_of(score_few_tiles);
      launch.reduction_threads = launch.reduction_rows = kFewTilesThreads;
    }
    JAX_SAMPLE_TRY(query_device(launch.reduction, launch.device));
    const uint32_t blocks = (launch.grid.rows * launch.grid.tiles - 1) / kSoftmaxWarps + 1;
    Launch shape = {blocks, 1, kSoftmaxWarps * kWarp};
    shape.early = launcher.is_independent && ranks.width <= 0 && launch.can_start_early(overrides);
    return launch.run(address_of(softmax_partials<Source>), shape, overrides, launcher);
  });
}

}  // namespace jax_sample::cuda
