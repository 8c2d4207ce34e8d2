// The final: a block a row, which names the best heat's leader. Where estimates cannot tell, or
// min-p drops that leader, it draws again with exact scores among the tiles still in doubt.
#pragma once

#include "cuda/tiled/heat.cuh"

namespace jax_sample::cuda {

template <class Logit>
class Final {
 public:
  JAX_SAMPLE_INLINE Final(const TiledProblem& problem, uint32_t number, Mailbox& mailbox)
      : settings_(problem.settings_of(number)),
        terms_(problem, settings_),
        row_(problem, number),
        heats_(heats_of(problem, number)),
        tiles_(problem.tiles),
        block_(mailbox) {}

  JAX_SAMPLE_INLINE int32_t winner() {
    await_heats();
    float least = -FLT_MAX, max = -kInfinity;
    if (terms_.filtered) {
      for_each_heat([&](const Heat& heat, uint32_t) { max = fmaxf(max, heat.max); });
      least = terms_.least_kept(block_max(block_, max));
    }
    Lead lead = {};
    for_each_heat([&](Heat heat, uint32_t) {
      max = max_or_nan(max, heat.max);
      if (heat.leader_logit < least) heat.lead.token |= Lead::kContested;
      if (heat.max >= least) lead = lead.against(heat.lead);
    });
    merge_in_block(lead, max, /*for_all=*/true);
    if (!is_valid(settings_, max)) return -1;
    if (terms_.greedy) return first_at(max);

    const bool estimates_hold =
        is_tame(settings_.temperature) && fabsf(max * terms_.rate) < Lead::kLargestEstimate;
    if (__builtin_expect(estimates_hold && lead.is_settled(), true)) return lead.token;
    uint32_t kept_level = 0;
    for_each_heat([&](const Heat& heat, uint32_t) {
      if (estimates_hold && heat.leader_logit >= least) {
        kept_level = greater(kept_level, heat.lead.level);
      }
    });
    return draw_exactly(max, {block_.reduce<Max>(kept_level)});
  }

 private:
  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_heat(Visit visit) const {
#pragma unroll 1
    for (uint32_t tile = threadIdx.x; tile < tiles_; tile += kTileThreads) {
      visit(Heat(heats_[tile]), tile);
    }
  }

  template <class Visit>
  JAX_SAMPLE_INLINE void for_each_token(uint32_t number, Visit visit) const {
    const BlockTile<Logit> tile(row_, number);
#pragma unroll
    for (int at = 0; at < tile.kTokens; ++at) visit(tile.logits[at], tile.token(at));
  }

  JAX_SAMPLE_INLINE int32_t first_at(float max) {
    uint32_t first_tile = ~0u, first = kLastIndex;
    for_each_heat([&](const Heat& heat, uint32_t tile) {
      if (heat.max == max) first_tile = lesser(first_tile, tile);
    });
    for_each_token(block_.reduce<Min>(first_tile), [&](float logit, uint32_t token) {
      if (logit == max) first = lesser(first, token);
    });
    return block_.reduce<Min>(first);
  }

  // Only tiles whose leader is not clearly behind `kept`, a kept token's lead, can hold the winner.
  JAX_SAMPLE_INLINE int32_t draw_exactly(float max, Lead kept) {
    const Scale<float> filter(max, terms_.filter_temperature, row_.size);
    const Draw draw = {{max, settings_.temperature, row_.size}, terms_.noise()};
    Entry best = Draw::opening();
    const float least =
        Order<float>::value(greater(min_p_cut(settings_, filter), draw.reach(Draw::score(best))));
    for (uint32_t first = 0; first < tiles_; first += kWarp) {
      const uint32_t tile = first + warp_lane();
      const Heat heat = tile < tiles_ ? heats_[tile] : Heat{{}, -kInfinity};
      const bool in_doubt =
          heat.max >= least && (heat.lead.level >= kept.level || kept.is_close(heat.lead.level));
      for (uint32_t left = __ballot_sync(kAllLanes, in_doubt); left; left &= left - 1) {
        for_each_token(first + __ffs(left) - 1, [&](float logit, uint32_t token) {
          if (logit >= least) best = draw.enter(best, logit, token);
        });
      }
    }
    return Order<float>::index(block_.reduce<Max>(best));
  }

  const Settings settings_;
  const Terms terms_;
  const TiledRow<Logit> row_;
  const Heat* const heats_;
  const uint32_t tiles_;
  Block block_;
};

template <class Logit>
__global__ void __launch_bounds__(kTileThreads)
    run_final(const __grid_constant__ TiledProblem problem) {
  __shared__ Mailbox mailbox;
  const int32_t winner = Final<Logit>(problem, blockIdx.x, mailbox).winner();
  if (threadIdx.x == 0) problem.token[blockIdx.x] = winner;
}

}  // namespace jax_sample::cuda
