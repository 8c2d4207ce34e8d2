#include "cuda/fused.h"

#include "core/edit_workspace.h"
#include "cuda/cluster/launch.h"
#include "cuda/edits.h"
#include "cuda/short/launch.h"
#include "cuda/tiled/launch.h"

namespace jax_sample::cuda {
namespace {

Status check_override(const char* name, int64_t value, int64_t least) {
  if (value == 0 || (value >= least && value <= 1024 && (value & (value - 1)) == 0)) return {};
  return invalid_argument(name, " is ", value, ", not a power of two from ", least, " to 1024");
}

// Checks a tiled route's workspace, and forgets one that the route does not need.
Status fit_workspace(Workspace& given, const Workspace& needed) {
  if (!needed.bytes) given = {};
  return check_workspace(given, needed.bytes, "the tiled route");
}

}  // namespace

Status run_fused(Problem problem, const Workspaces& workspaces, LaunchOverrides overrides,
                 const Launcher& launcher) {
  JAX_SAMPLE_TRY(check_override("block_threads", overrides.block_threads, 128));
  JAX_SAMPLE_TRY(check_override("cluster_blocks", overrides.cluster_blocks, 1));
  JAX_SAMPLE_TRY(check_override("block_tiles", overrides.block_tiles, 1));
  JAX_SAMPLE_TRY(check_override("row_lanes", overrides.row_lanes, 1));
  if (problem.batch.rows == 0) return {};
  JAX_SAMPLE_TRY(attach_edit_workspace(problem, workspaces.edits));
  if (has_edits(problem)) JAX_SAMPLE_TRY(launch_make_edits(problem, launcher));
  const Route route = choose_route(problem, workspaces, overrides);
  if (route == Route::kCluster) return launch_clusters(problem, overrides, launcher);
  if (route == Route::kShort) return launch_short_rows(problem, overrides, launcher);

  const Workspaces needed = tiled_workspaces(problem);
  Workspaces used = workspaces;
  JAX_SAMPLE_TRY(fit_workspace(used.main, needed.main));
  JAX_SAMPLE_TRY(fit_workspace(used.softmax, needed.softmax));
  const auto launch = route == Route::kTiledDraw ? launch_tiled_draw : launch_tiled_softmax;
  return launch(problem, used, overrides, launcher);
}

}  // namespace jax_sample::cuda
