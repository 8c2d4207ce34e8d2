// A residual's weight within one tile, for a cdf draw and for block verification.
#pragma once

#include "core/residual.h"
#include "cuda/common/collectives.cuh"
#include "cuda/common/packet.cuh"

namespace jax_sample::cuda {

constexpr int kRunTokens = 8;

// Whether the tile's logits can be loaded by packets, and need nothing done to them.
JAX_SAMPLE_INLINE bool is_plain_tile(const Distribution& row, uint32_t tile) {
  const AnyLogits<float>& logits = row.unedited();
  return row.is_as_stored() && reinterpret_cast<uintptr_t>(logits.data) % 16 == 0 &&
         logits.has(tile * kTileTokens + (kTileTokens - 1));
}

JAX_SAMPLE_INLINE void load_run(const AnyLogits<float>& row, uint32_t first,
                                float (&logits)[kRunTokens]) {
  const auto load = [&](auto stored) {
    using Stored = decltype(stored);
    constexpr int kTokens = Packet<Stored>::kTokens;
#pragma unroll
    for (int start = 0; start < kRunTokens; start += kTokens) {
      const auto packet = load_packet(static_cast<const Stored*>(row.data) + first + start);
#pragma unroll
      for (int at = 0; at < kTokens; ++at) logits[start + at] = packet.value(at);
    }
  };
  row.type == LogitType::kFloat32   ? load(float{})
  : row.type == LogitType::kFloat16 ? load(Float16{})
                                    : load(BFloat16{});
}

// All lanes of a warp get the result.
JAX_SAMPLE_INLINE Weight weigh_tile(const Residual& residual, uint32_t tile) {
  const Distribution &target = residual.target, *draft = residual.draft();
  const uint32_t start = tile * kTileTokens, end = start + kTileTokens;
  Weight own = 0;
  if (draft && is_plain_tile(target, tile) && is_plain_tile(*draft, tile)) {
#pragma unroll 2
    for (uint32_t first = start + warp_lane() * kRunTokens; first < end;
         first += kWarp * kRunTokens) {
      float p[kRunTokens], q[kRunTokens];
      load_run(target.unedited(), first, p), load_run(draft->unedited(), first, q);
#pragma unroll
      for (int at = 0; at < kRunTokens; ++at) {
        const float weight = target.weight(target.if_kept(p[at], first + at));
        own += round_weight(residual.rest_after(weight, q[at]) * residual.scale.unit);
      }
    }
  } else {
#pragma unroll 2
    for (uint32_t token = start + warp_lane(); token < end; token += kWarp)
      own += residual.weight(target.kept_logit(token), token);
  }
  return warp_reduce<Sum>(own);
}

}  // namespace jax_sample::cuda
