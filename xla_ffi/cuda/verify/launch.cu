#include "cuda/device.h"
#include "cuda/fused.h"
#include "cuda/verify/kernels.cuh"
#include "cuda/verify/launch.h"

namespace jax_sample::cuda {

Status run_verification(Verification v, const VerificationWorkspaces& workspaces,
                        LaunchOverrides overrides, const Launcher& launcher) {
  const uint32_t sequences = v.sequences.batch.rows;
  if (sequences == 0) return {};
  JAX_SAMPLE_TRY(attach_workspaces(v, workspaces));
  JAX_SAMPLE_TRY(run_fused(v.target, workspaces.target, overrides, launcher));
  if (v.draft.logits.width != kAbsent) {
    Launcher beside_target = launcher;
    beside_target.is_independent = true;
    JAX_SAMPLE_TRY(run_fused(v.draft, workspaces.draft, overrides, beside_target));
  }

  Device device;
  JAX_SAMPLE_TRY(query_device(address_of(draw_in_tiles), device));
  // A warp gets several tiles only once there are enough warps to fill the chip a few times over.
  const uint32_t most_blocks = (v.tiles - 1) / kResidualWarps + 1;
  const uint32_t blocks = std::clamp<uint32_t>(device.sms * 24 / sequences, 1, most_blocks);
  Launch by_sequence = {sequences, 1, kSequenceThreads};
  Launch by_tile = {sequences * blocks, 1, kResidualWarps * kWarp};
  by_sequence.early = by_tile.early = device.has_hopper_code && !overrides.before_hopper();
  JAX_SAMPLE_TRY(launcher.launch("finding the stops", address_of(find_stops), by_sequence, v));
  JAX_SAMPLE_TRY(
      launcher.launch("drawing from the residual", address_of(draw_in_tiles), by_tile, v, blocks));
  return launcher.launch("writing the tokens", address_of(write_tokens), by_sequence, v);
}

}  // namespace jax_sample::cuda
