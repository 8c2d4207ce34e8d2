#include "cuda/device.h"
#include "cuda/fused.h"
#include "cuda/verify/kernels.cuh"
#include "cuda/verify/launch.h"
#include "cuda/verify/short_rows.cuh"

namespace jax_sample::cuda {
namespace {

// How much work `draw_in_tiles` hands to each SM. Both were tuned on an H100.
constexpr uint32_t kWarpsPerSm = 48, kBlocksPerSm = 72;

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

Status verify_in_tiles(const Verification& v, const Device& device, bool early,
                       const Launcher& launcher) {
  const uint32_t sequences = v.sequences.batch.rows;
  // While the chip has room, several warps share a tile. A cdf draw needs each tile's whole weight.
  uint32_t log2_shares = 0;
  const uint64_t tiles = uint64_t(sequences) * v.tiles;
  while (!v.tile_weights && log2_shares < 3 && tiles << log2_shares <= device.sms * kWarpsPerSm)
    ++log2_shares;
  // A warp gets several tiles only once there are enough warps to fill the chip a few times over.
  const uint32_t most_blocks = ((v.tiles << log2_shares) - 1) / kResidualWarps + 1;
  const uint32_t blocks =
      std::clamp<uint32_t>(device.sms * kBlocksPerSm / sequences, 1, most_blocks);
  const bool has_an_sm_each = sequences <= device.sms;
  Launch by_sequence = {sequences, 1, has_an_sm_each ? kMostSequenceThreads : kLeastBlockThreads};
  Launch by_tile = {sequences * blocks, 1, kResidualWarps * kWarp};
  by_sequence.early = by_tile.early = early;
  JAX_SAMPLE_TRY(launcher.launch("finding the stops", address_of(find_stops), by_sequence, v));
  JAX_SAMPLE_TRY(launcher.launch("drawing from the residual", address_of(draw_in_tiles), by_tile, v,
                                 blocks, log2_shares));
  return launcher.launch("writing the tokens", address_of(write_tokens), by_sequence, v);
}

}  // namespace

Status run_verification(Verification v, const VerificationWorkspaces& workspaces,
                        LaunchOverrides overrides, const Launcher& launcher) {
  if (v.sequences.batch.rows == 0) return {};
  JAX_SAMPLE_TRY(attach_workspaces(v, workspaces));
  JAX_SAMPLE_TRY(run_fused(v.target, workspaces.target, overrides, launcher));
  if (v.draft.logits.width != kAbsent) {
    Launcher beside_target = launcher;
    beside_target.is_independent = true;
    JAX_SAMPLE_TRY(run_fused(v.draft, workspaces.draft, overrides, beside_target));
  }
  Device device;
  JAX_SAMPLE_TRY(query_device(address_of(draw_in_tiles), device));
  if (has_short_rows(v)) return verify_in_one_kernel(v, device, launcher);
  return verify_in_tiles(v, device, device.has_hopper_code && !overrides.before_hopper(), launcher);
}

}  // namespace jax_sample::cuda
