// One thread's share of the weight of a whole row, and of the tokens that a cut keeps.
#pragma once

#include "cuda/cluster/reader.cuh"

namespace jax_sample::cuda {

// A sum of a few weights, in two pieces of 23 bits. Three multiply-adds make the pieces, whereas a
// conversion from float to 64 bits would be as slow as the exponential itself.
struct SplitWeight {
  // Adding this to a float under 2^23 leaves its whole part in the low bits of the sum. The bits of
  // the base itself pile up in `high` and `low`, and `whole` takes them off.
  static constexpr float kBase = 0x1p23f;

  uint32_t high, low;

  // Stands for round_weight(exp_z * unit) exactly.
  static JAX_SAMPLE_INLINE SplitWeight of(float exp_z, float unit) {
    const float high = __fmaf_rd(exp_z, unit * (1 / kBase), kBase);
    const float low = fmaf(exp_z, unit, fmaf(high, -kBase, (kBase + 1) * kBase));
    return {__float_as_uint(high), __float_as_uint(low)};
  }

  JAX_SAMPLE_INLINE void operator+=(SplitWeight other) { high += other.high, low += other.low; }

  JAX_SAMPLE_INLINE Weight whole(uint32_t terms) const {
    const uint32_t bases = terms * __float_as_uint(kBase);
    return Weight(high - bases) * (1 << 23) + (low - bases);
  }
};

template <class Source>
JAX_SAMPLE_INLINE Weight weigh_whole_row(const Reader<Source>& reader, const Scale<float>& scale) {
  Weight all = 0;
  reader.template for_each_packet<true>([&](const auto& logits, uint32_t) {
    SplitWeight sum = {};
#pragma unroll
    for (const float logit : logits) sum += SplitWeight::of(scale.exp_z(logit), scale.unit);
    all += sum.whole(sizeof(logits) / sizeof(float));
  });
  return all;
}

template <class Source>
JAX_SAMPLE_INLINE NestedSums sum_whole_row(const Reader<Source>& reader,
                                           SortKeyOf<typename Source::Value> cut,
                                           const Scale<typename Source::Value>& scale) {
  using Value = typename Source::Value;
  const Value tied = Order<Value>::value(cut), above = Order<Value>::value_above(cut);
  // The cut keeps the ties before `ties_end`. Those in the packet that it splits are taken singly.
  const uint32_t ties_end = min<uint32_t>(max(Order<Value>::index(cut), -1) + 1u, reader.size());
  const uint32_t split = reader.packet_start(ties_end), token = split + reader.lane();
  uint32_t count =
      token < ties_end && Order<Value>::sort_key(reader.at(token), token) >> 32 == cut >> 32;
  Weight all = 0, kept = count ? scale.weight(tied) : 0;

  reader.for_each_packet([&](const auto& logits, uint32_t first_token) {
    constexpr int kTokens = sizeof(logits) / sizeof(Value);
    const Value least = first_token < split ? tied : above;
    SplitWeight weights[kTokens], sum = {};
    Value highest = logits[0];
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      sum += weights[at] = SplitWeight::of(scale.exp_z(logits[at]), scale.unit);
      highest = max_or_nan(highest, logits[at]);
    }
    all += sum.whole(kTokens);
    if (!(highest >= least)) return;
    uint32_t terms = 0;
    sum = {};
#pragma unroll
    for (int at = 0; at < kTokens; ++at) {
      const uint32_t keeps =
          opaque<uint32_t>(logits[at] >= least);  // Hidden, so that the compiler multiplies by it:
                                                  // selects would share the busier pipe.
      sum += {keeps * weights[at].high, keeps * weights[at].low}, terms += keeps;
    }
    kept += sum.whole(terms), count += terms;
  });
  return {all, {kept, count}};
}

}  // namespace jax_sample::cuda
