#include <utility>

#include "cuda/device.h"
#include "cuda/fused.h"
#include "cuda/tiled/launch.h"
#include "cuda/verify/kernels.cuh"
#include "cuda/verify/launch.h"
#include "cuda/verify/short_rows.cuh"

namespace jax_sample::cuda {
namespace {

Status verify_in_one_kernel(const Verification& v, const Device& device, const Launcher& launcher) {
  // Each lane repeats the steps before the draw, so a large batch gives each at least 16 tokens.
  const uint64_t sequences = v.sequences.batch.rows;
  uint32_t log2_lanes = 0;
  const auto is_busy = [&] { return sequences << log2_lanes >= device.sms * 512u; };
  while (log2_lanes < 5 && v.target.vocab.size >> log2_lanes > (is_busy() ? 31 : 1)) ++log2_lanes;
  const uint32_t blocks = ((sequences << log2_lanes) - 1) / kShortSequenceThreads + 1;
  return launcher.launch("verifying short rows", address_of(verify_short_rows),
                         {blocks, 1, kShortSequenceThreads}, v, log2_lanes);
}

Status verify_in_tiles(const Verification& v, LeftPartials left, const Device& device, bool early,
                       const Launcher& launcher) {
  const uint32_t sequences = v.sequences.batch.rows;
  const auto by_sequence = [&](const char* action, auto kernel, const auto&... arguments) {
    Launch launch = {sequences, 1,
                     sequences <= device.sms ? kMostSequenceThreads : kLeastBlockThreads};
    launch.early = early;
    return launcher.launch(action, address_of(kernel), launch, v, arguments...);
  };
  // A warp gets several parts only once there are enough warps to fill the chip a few times over.
  const auto by_part = [&](const char* action, auto kernel, uint32_t states, uint32_t parts,
                           auto last) {
    const uint32_t blocks = std::clamp<uint32_t>(device.sms * tuning::kResidualBlocksPerSm / states,
                                                 1, (parts - 1) / kResidualWarps + 1);
    Launch launch = {states * blocks, 1, kResidualWarps * kWarp};
    launch.early = early;
    return launcher.launch(action, address_of(kernel), launch, v, blocks, last);
  };

  if (v.by_block) {
    JAX_SAMPLE_TRY(by_sequence("finding the doubts", find_doubts, std::exchange(left, {})));
    if (const int32_t doubts = v.draft_tokens.width - 1; doubts > 0)
      JAX_SAMPLE_TRY(
          by_part("weighing the doubts", weigh_tiles, sequences * doubts, v.tiles, true));
  }
  JAX_SAMPLE_TRY(by_sequence("finding the stops", find_stops, left));
  if (v.tile_weights) {
    JAX_SAMPLE_TRY(by_part("weighing the residual", weigh_tiles, sequences, v.tiles, false));
  } else {
    // While the chip has room, several warps share a tile.
    uint32_t log2_shares = 0;
    const uint64_t tiles = uint64_t(sequences) * v.tiles;
    while (log2_shares < 3 && tiles << log2_shares <= device.sms * tuning::kResidualWarpsPerSm)
      ++log2_shares;
    JAX_SAMPLE_TRY(by_part("drawing from the residual", draw_in_tiles, sequences,
                           v.tiles << log2_shares, log2_shares));
  }
  return by_sequence("writing the last draws", write_last_draws);
}

// Starts the statistics of one side's rows. If it leaves them as partials, it sets `left`.
Status start_statistics(const Problem& p, const Workspaces& workspaces, LaunchOverrides overrides,
                        const Launcher& launcher, const SoftmaxPartial*& left) {
  if (!p.batch.rows || choose_route(p, workspaces, overrides) != Route::kTiledSoftmax)
    return run_fused(p, workspaces, overrides, launcher);
  JAX_SAMPLE_TRY(
      check_workspace(workspaces.softmax, tiled_workspaces(p).softmax.bytes, "the tiled route"));
  left = static_cast<const SoftmaxPartial*>(workspaces.softmax.data);
  return launch_softmax_partials(p, workspaces, overrides, launcher);
}

}  // namespace

Status run_verification(Verification v, const VerificationWorkspaces& workspaces,
                        LaunchOverrides overrides, const Launcher& launcher) {
  if (v.sequences.batch.rows == 0) return {};
  JAX_SAMPLE_TRY(attach_workspaces(v, workspaces));
  Device device;
  JAX_SAMPLE_TRY(query_device(address_of(draw_in_tiles), device));
  LeftPartials left = {};
  const auto start = [&](const Problem& p, const Workspaces& own, const Launcher& by,
                         auto& partials) {
    return has_short_rows(v) ? run_fused(p, own, overrides, by)
                             : start_statistics(p, own, overrides, by, partials);
  };
  Launcher beside = launcher;
  beside.precedes_ours = true;
  JAX_SAMPLE_TRY(start(v.target, workspaces.target, beside, left.target));
  beside.is_independent = true;
  if (v.draft.logits.width != kAbsent)
    JAX_SAMPLE_TRY(start(v.draft, workspaces.draft, beside, left.draft));
  if (has_short_rows(v)) return verify_in_one_kernel(v, device, launcher);
  return verify_in_tiles(v, left, device, device.can_start_early(overrides), launcher);
}

}  // namespace jax_sample::cuda
