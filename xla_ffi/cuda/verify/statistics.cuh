// A verification's rows that the tiled softmax has left as partials. A warp finishes each, in the
// kernel that judges it, because a kernel of its own would take longer to start than to run.
#pragma once

#include "core/any_logits.h"
#include "core/settings.h"
#include "cuda/common/early_launch.cuh"
#include "cuda/common/packet.cuh"
#include "cuda/common/softmax.cuh"

namespace jax_sample::cuda {

// Either is null if a route has written that side's statistics itself.
struct LeftPartials {
  const SoftmaxPartial *target, *draft;
};

// Writes what the Rule would for a row with no filter but its temperature.
JAX_SAMPLE_INLINE void finish_statistics(const Problem& p, const SoftmaxPartial* all,
                                         uint32_t row) {
  const uint32_t tiles = indexed_tiles(p.vocab.size);
  const SoftmaxPartial* const partials =
      all + p.batch.place(row, p.logits.axes) * tiles_in_row(p.vocab.size);
  Settings settings;
  if (p.temperature) settings.temperature = *p.row_of(p.temperature, row, 1);
  wait_for_last_kernel();
  float maximum = -kInfinity;
#pragma unroll 8
  for (uint32_t tile = warp_lane(); tile < tiles; tile += kWarp)
    maximum = max_or_nan(maximum, partials[tile].maximum);
  maximum = warp_max(maximum);
  if (!is_valid(settings, maximum)) {
    if (warp_lane() == 0) {
      p.row_max.set(row, kNaN), p.log_total.set(row, kNaN);
      p.cut_logit.set(row, kNaN), p.cut_index.set(row, -1);
    }
    return;
  }

  const Scale<float> scale(maximum, draw_temperature(settings), p.vocab.weight_unit);
  Weight total = 0;
  uint32_t first_tile = ~0u;
#pragma unroll 2
  for (uint32_t tile = warp_lane(); tile < tiles; tile += kWarp) {
    total += partials[tile].on_scale(scale).total;
    if (partials[tile].maximum == maximum) first_tile = min(first_tile, tile);
  }
  total = warp_reduce<Sum>(total), first_tile = warp_reduce<Min>(first_tile);
  SortKeyOf<float> cut = scale.finite_cut();
  if (is_greedy(settings)) {
    const AnyLogits<float> logits(p, row);
    uint32_t first = kLastIndex;
#pragma unroll 4
    for (uint32_t at = warp_lane(); at < kTileTokens; at += kWarp) {
      const uint32_t token = first_tile * kTileTokens + at;
      if (logits.has(token) && logits.at(token) == maximum) first = min(first, token);
    }
    cut = Order<float>::sort_key(maximum, warp_reduce<Min>(first)), total = Weight(scale.unit);
  }
  if (warp_lane() != 0) return;
  p.row_max.set(row, maximum + 0.0f), p.log_total.set(row, scale.log_of(total));
  p.cut_logit.set(row, Order<float>::value(cut)), p.cut_index.set(row, Order<float>::index(cut));
}

}  // namespace jax_sample::cuda
