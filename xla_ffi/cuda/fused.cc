#include "cuda/fused.h"

#include "cuda/cluster/launch.h"
#include "cuda/tiled/launch.h"

namespace jax_sample::cuda {
namespace {

Status check_override(const char* name, int64_t value, int64_t least) {
  if (value == 0 || (value >= least && value <= 1024 && (value & (value - 1)) == 0)) return {};
  return invalid_argument(name, " is ", value, ", not a power of two from ", least, " to 1024");
}

}  // namespace

Status run_fused(const Problem& problem, const Workspaces& workspaces, LaunchOverrides overrides,
                 const Launcher& launcher) {
  JAX_SAMPLE_TRY(check_override("block_threads", overrides.block_threads, 128));
  JAX_SAMPLE_TRY(check_override("cluster_blocks", overrides.cluster_blocks, 1));
  JAX_SAMPLE_TRY(check_override("block_tiles", overrides.block_tiles, 1));
  if (problem.batch.rows == 0) return {};
  switch (choose_route(problem, workspaces, overrides)) {
    case Route::kTiledDraw:
      return launch_tiled_draw(problem, workspaces, overrides, launcher);
    default:
      return launch_clusters(problem, overrides, launcher);
  }
}

}  // namespace jax_sample::cuda
