#include "cuda/dispatch.h"

#include "core/tile_workspace.h"

namespace jax_sample::cuda {
namespace {

// A shorter row would not fill one block of the tiled kernels.
constexpr int32_t kLeastTiledVocab = 4096;

bool all_operands_are_flat(const Problem& p) {
  bool flat = p.batch.is_flat(p.noise_axes);
  for_each_operand(
      p, [&](const char*, const auto& operand, int32_t) { flat &= p.batch.is_flat(operand.axes); });
  return flat;
}

bool tiled_draw_accepts(const Problem& p) {
  const bool known = has_only(p, p.logits, p.bitmask, p.key, p.noise_place, p.temperature, p.top_k,
                              p.top_p, p.min_p, p.token);
  // Greedy rows need neither a cut nor noise.
  const bool simple = p.all_greedy || (!p.top_k && !p.top_p && p.noise.mode == NoiseMode::kLow);
  // Each draw has its own partials, so those of many draws from one row could dwarf the logits.
  const bool one_draw_a_row = p.logits.axes == p.batch.all_axes;
  // The rows are a grid's second dimension, and a tile's end must fit an int32.
  const bool fits = p.batch.rows <= 65535 && p.vocab.size <= 1 << 30;
  return known && simple && one_draw_a_row && fits && all_operands_are_flat(p);
}

}  // namespace

Workspaces wanted_workspaces(const Problem& p) {
  Workspaces wanted;
  if (p.vocab.size >= kLeastTiledVocab && tiled_draw_accepts(p)) {
    wanted.main.bytes = tile_workspace_size(p.batch.rows, p.vocab.size);
  }
  return wanted;
}

Route choose_route(const Problem& p, const Workspaces& workspaces, LaunchOverrides overrides) {
  if (overrides.block_threads || overrides.cluster_blocks > 1) return Route::kCluster;
  return workspaces.main.bytes && tiled_draw_accepts(p) ? Route::kTiledDraw : Route::kCluster;
}

}  // namespace jax_sample::cuda
