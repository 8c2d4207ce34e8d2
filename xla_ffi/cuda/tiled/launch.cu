#include "cuda/tiled/block_partials.cuh"
#include "cuda/tiled/launch.h"
#include "cuda/tiled/reduce.cuh"
#include "cuda/tiled/warp_partials.cuh"

namespace jax_sample::cuda {
namespace {

// Results never depend on this. The figures come from a sweep on an H100.
int64_t choose_block_tiles(const Problem& p, int64_t sms) {
  const int64_t tiles = p.batch.rows * tiles_in_row(p.vocab);
  // Min-p leaves so few tokens that pruning pays sooner.
  if (tiles <= sms * (p.min_p.data ? 2 : 7)) return 1;
  // A longer block opens less often and prunes better, but the last ones leave the chip idle.
  const bool longest =
      tiles >= sms * 1440 && p.type != LogitType::kFloat32 && !p.min_p.data && !p.all_greedy;
  return kWarpsPerBlock * (longest ? 4 : tiles >= sms * 360 ? 2 : 1);
}

template <class Logit>
Status launch(const Problem& problem, void* workspace, TiledOverrides overrides,
              cudaStream_t stream) {
  int device, sms;
  cudaFuncAttributes compiled;
  JAX_SAMPLE_TRY(check(cudaGetDevice(&device), "finding the device"));
  JAX_SAMPLE_TRY(check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device),
                       "querying the device"));
  JAX_SAMPLE_TRY(
      check(cudaFuncGetAttributes(&compiled, reduce_partials<Logit>), "loading the final"));

  const uint32_t rows = problem.batch.rows;
  const TiledProblem tiled(
      problem, workspace,
      overrides.block_tiles ? overrides.block_tiles : choose_block_tiles(problem, sms));
  const bool by_blocks = tiled.block_tiles == 1;
  // A row's blocks start together, which suits the memory better than a block of each row.
  const cudaLaunchConfig_t partials = {dim3((tiled.tiles - 1) / tiled.block_tiles + 1, rows),
                                       dim3(by_blocks ? kTileThreads : kWarpsPerBlock * kWarp), 0,
                                       stream};
  JAX_SAMPLE_TRY(
      check(cudaLaunchKernelEx(&partials, by_blocks ? block_partials<Logit> : warp_partials<Logit>,
                               tiled),
            "launching the heats"));

  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const bool can_await = compiled.ptxVersion >= 90 && !overrides.before_hopper;
  const cudaLaunchConfig_t reduction = {dim3(rows), dim3(kTileThreads), 0, stream,
                                        &early,     can_await};
  return check(cudaLaunchKernelEx(&reduction, reduce_partials<Logit>, tiled),
               "launching the final");
}

}  // namespace

bool suits_tiles(const Problem& p) {
  for (const AxisSet axes : {p.key.axes, p.noise_place.axes, p.noise_axes, p.bitmask.axes,
                             p.temperature.axes, p.top_p.axes, p.min_p.axes}) {
    if (axes != 0 && axes != p.batch.all_axes) return false;
  }
  // A grid has this many rows at most, and a tile's end must fit an int32.
  const bool fits = p.batch.rows <= 65535 && p.vocab <= 1 << 30 && p.mask_words < 1 << 30;
  return fits && p.task == Task::kSample && p.logits.axes == p.batch.all_axes &&
         (p.all_greedy || !(p.top_k.data || p.top_p.data || p.high_noise));
}

Status launch_tiled(const Problem& problem, void* workspace, size_t workspace_bytes,
                    TiledOverrides overrides, cudaStream_t stream) {
  const size_t needed = tile_workspace_size(problem.batch.rows, problem.vocab);
  if (workspace_bytes < needed || reinterpret_cast<uintptr_t>(workspace) % alignof(TilePartial)) {
    return invalid_argument("the workspace has " + std::to_string(workspace_bytes) +
                            " bytes, and the tiled draw needs " + std::to_string(needed) +
                            " on a 16-byte boundary");
  }
  return with_logit_type(problem.type, [&](auto logit) -> Status {
    if constexpr (std::is_same_v<decltype(logit), double>) {
      return invalid_argument("float64 logits need random_val");
    } else {
      return launch<decltype(logit)>(problem, workspace, overrides, stream);
    }
  });
}

}  // namespace jax_sample::cuda
