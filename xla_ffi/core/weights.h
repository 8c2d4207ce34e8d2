// From logits to z and to weights.
//
// Weights are 64-bit fixed point. Their sums are exact, so no result depends on how a row was
// split among threads, on the batch around it or on its alignment.
#pragma once

#include "core/fast_math.h"
#include "core/order.h"

namespace jax_sample {

using Weight = uint64_t;

struct WeightAndCount {
  Weight weight;
  uint64_t count;

  JAX_SAMPLE_INLINE WeightAndCount operator+(WeightAndCount other) const {
    return {weight + other.weight, count + other.count};
  }
};

// The sums over what two cuts keep, of which the inner one keeps less. One pass finds both.
struct NestedSums {
  Weight outer;
  WeightAndCount inner;
};

// The sums behind a softmax, over the tokens whose z is finite.
struct SoftmaxSums {
  Weight total;
  Weight surprisal;  // of each weight w times -log2(w), which is less than the maximum's weight
  uint64_t count;

  JAX_SAMPLE_INLINE SoftmaxSums operator+(SoftmaxSums other) const {
    return {total + other.total, surprisal + other.surprisal, count + other.count};
  }

  // A token's log-probability is z - log_total, so the entropy is log_total - the mean of z.
  JAX_SAMPLE_INLINE float entropy(float log_total) const {
    return log_total + float(surprisal) / total / kLog2E;
  }
};

// Which of those are wanted besides the total.
struct SoftmaxExtras {
  bool surprisal, count;
};

// The least whole weight that reaches `share` of `total`. It is at least 1, because the first token
// is always kept.
JAX_SAMPLE_INLINE Weight share_of(double share, Weight total) {
  return max<Weight>(min(Weight(ceil(share * double(total))), total), 1);
}

#ifdef __CUDACC__
JAX_SAMPLE_INLINE Weight round_weight(float weight) { return __float2ull_rn(weight); }
#else
// The nearest integer to a weight under 2^51, by an addition that compilers can vectorise.
JAX_SAMPLE_INLINE Weight round_weight(float weight) {
  return bit_cast<Weight>(double(weight) + 0x1p52) - bit_cast<Weight>(0x1p52);
}
#endif

// Whether plain float32 arithmetic with this temperature is safe from overflow.
JAX_SAMPLE_INLINE bool is_moderate(float temperature) {
  return 1e-20f < temperature && temperature < 1e20f;
}

// The fixed-point weight of a row's maximum. It is the largest power of two for which the weights
// of `vocab` tokens still add up to at most 2^63. It stops at 2^46, because the GPU sums a weight
// as two pieces of 23 bits, each of which must fit a float32's mantissa.
inline float weight_unit_for(int32_t vocab) {
  float unit = 0x1p46f;
  while (double(unit) * vocab > 0x1p63) unit /= 2;
  return unit;
}

// The least logit whose z, which is (logit - maximum) / temperature, is at least `least_z`.
JAX_SAMPLE_INLINE float logit_at_z(float least_z, float maximum, float temperature) {
  return fma_rounded_up(temperature, least_z, maximum);
}

// The softmax of one row before it is normalised: the row's maximum, and a temperature above 0.
template <class Value>
struct Scale {
  Value maximum;
  float temperature;
  // log2(weight) = (logit * shrink - maximum * shrink) * rate. `shrink` is a power of two that
  // keeps the gap and the rate within float32 for every temperature.
  float shrink, rate;
  float unit;  // the weight of the maximum, from weight_unit_for

  Scale() = default;
  JAX_SAMPLE_INLINE Scale(Value maximum, float temperature, float unit)
      : maximum(maximum), temperature(temperature), unit(unit) {
    const bool uniform = temperature == kInfinity;
    shrink = uniform ? 0x1p-64f : temperature > 1 ? 0.25f : 1.0f;
    rate = uniform ? 0x1p-100f : kLog2E * reciprocal(temperature * shrink);
  }

  JAX_SAMPLE_INLINE float z(float logit) const {
    if (logit == maximum) return 0;
    if (logit == -kInfinity || maximum == kInfinity) return -kInfinity;
    const float gap = logit - maximum;
    const float z =
        gap >= -FLT_MAX ? gap / temperature : (logit / 2 - maximum / 2) / temperature * 2;
    return max(z, -FLT_MAX);
  }

  // Takes one logit or a vector of them.
  template <class Values>
  JAX_SAMPLE_INLINE Values log2_weight(Values logit) const {
    const Values exponent = (logit * shrink - maximum * shrink) * rate;
    return exponent < 0.0f ? exponent : 0.0f;  // a NaN here is inf - inf, and so a maximum too
  }

  JAX_SAMPLE_INLINE float exp_z(Value logit) const {
    if (Order<Value>::kWide && temperature == kInfinity && maximum < kInfinity) {
      return logit > -kInfinity;  // no shrink is small enough for float64
    }
    return fast_exp2(float(log2_weight(logit)));
  }

  JAX_SAMPLE_INLINE Weight weight(Value logit) const { return round_weight(exp_z(logit) * unit); }

  // One token's term of SoftmaxSums::surprisal.
  JAX_SAMPLE_INLINE Weight surprisal(float logit) const {
    return round_weight(exp_z(logit) * unit * -max(log2_weight(logit), -100.0f));
  }

  JAX_SAMPLE_INLINE float log_of(Weight total) const { return accurate_log(float(total) / unit); }

  // The cut that keeps every token whose z is finite.
  JAX_SAMPLE_INLINE SortKeyOf<Value> finite_cut() const {
    return Order<Value>::at_least(maximum == kInfinity ? maximum : Order<Value>::kLowestFinite);
  }

  // The cut that keeps every token whose z is finite and at least `least_z`, which is at most 0.
  JAX_SAMPLE_INLINE SortKeyOf<Value> cut_at(float least_z) const {
    const float least = logit_at_z(least_z, maximum, temperature);
    return maximum < kInfinity && least > -FLT_MAX ? Order<Value>::at_least(least) : finite_cut();
  }
};

// What a selection adds up: tokens, or their weights.
template <class Value>
struct Measure {
  Scale<Value> scale;
  bool counts;

  JAX_SAMPLE_INLINE Weight of(Value logit) const { return counts ? 1 : scale.weight(logit); }
};

}  // namespace jax_sample
